/* gguf_config.c: the family reads what config.json could have said; the rest is added here. */
#include "model/load/gguf/gguf_config.h"

#include <math.h>
#include <string.h>

#include "base/gguf_path.h"
#include "base/macros.h"
#include "model/load/gguf/config_keys.h"
#include "model/load/gguf/end_tokens.h"
#include "model/load/gguf/parts.h"
#include "model/load/gguf/stored_layouts.h"

static enum status read_architecture(struct gguf_source *source, struct error *err)
{
    const struct gguf *file = source->file;
    const char *type = "model";
    const char *name = NULL;
    TRY(gguf_get_string(file, "general.type", &type, err));
    if (strcmp(type, "model") != 0)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s is not a whole model: its \"general.type\" is \"%.40s\"", file->path,
                         type);
    TRY(gguf_require(file, "general.architecture", err));
    TRY(gguf_get_string(file, "general.architecture", &name, err));
    if (gguf_architecture_find(name, &source->architecture, err) != STATUS_OK)
        return error_prefix(err, "%s", file->path);
    return STATUS_OK;
}

/* For a key that would change the arithmetic in a way that the forward pass lacks. */
static enum status expect(const struct gguf *file, const char *key, double only, struct error *err)
{
    const struct gguf_value *found = gguf_find(file, key);
    double value = only;
    if (found != NULL && found->type == GGUF_BOOL && !found->is_array)
        value = (double)gguf_integer_at(found, 0);
    else
        TRY(gguf_get_number(file, key, &value, err));
    if (value != only)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s: a \"%s\" of %g is not supported; for this model it must be %g",
                         file->path, key, value, only);
    return STATUS_OK;
}

static enum status check_attention(const struct gguf_source *source,
                                   const struct model_description *model, struct error *err)
{
    const struct gguf *file = source->file;
    TRY(expect(file, "prism.hadamard.version", 0, err)); /* Its weights are stored rotated. */
    TRY(expect(file, gguf_key_of(source, "attention.causal").text, 1, err));
    TRY(expect(file, gguf_key_of(source, "attention.temperature_scale").text, 0, err));
    if (model->latent.kv_rank != 0 || model->rope.kind == ROPE_NONE)
        return STATUS_OK;
    TRY(expect(file, gguf_key_of(source, "attention.value_length").text, model->head_dim, err));
    return expect(file, gguf_key_of(source, "rope.dimension_count").text, model->head_dim, err);
}

/* The pattern is a flag for each layer, or the period with which a layer sees everything. */
static enum status read_windows(const struct gguf_source *source, struct model_config *config,
                                struct error *err)
{
    struct model_description *model = &config->description;
    const struct gguf_key key = gguf_key_of(source, "attention.sliding_window_pattern");
    const struct gguf_value *flags = gguf_find(source->file, key.text);
    int64_t window = 0;
    int64_t period = 0;
    TRY(gguf_get_integer(source->file, gguf_key_of(source, "attention.sliding_window").text, 0,
                         CONFIG_MAX_CONTEXT, &window, err));
    if (window == 0 || model->latent.kv_rank != 0)
        return STATUS_OK;
    if (flags == NULL || !flags->is_array) {
        flags = NULL;
        TRY(gguf_get_integer(source->file, key.text, 0, MODEL_MAX_LAYERS, &period, err));
    } else if (flags->count != model->layer_count ||
               !(gguf_is_kind(flags, GGUF_BOOLS) || gguf_is_kind(flags, GGUF_INTEGERS))) {
        return error_set(err, STATUS_CORRUPT, "%s: \"%s\" must have a flag for each of %u layers",
                         source->file->path, key.text, model->layer_count);
    }
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        const bool slides = flags != NULL ? gguf_integer_at(flags, layer) != 0
                                          : period == 0 || (layer + 1) % period != 0;
        model->windows[layer] = slides ? (uint32_t)window : 0;
    }
    if (strcmp(config->family, family_llama.model_type) == 0)
        config->family = family_mistral.model_type;
    return STATUS_OK;
}

static enum status read_rope_amplitude(const struct gguf_source *source,
                                       struct model_description *model, struct error *err)
{
    const struct gguf_key key = gguf_key_of(source, "rope.scaling.attn_factor");
    if (model->rope.kind != ROPE_YARN || model->latent.kv_rank != 0)
        return expect(source->file, key.text, 1, err);
    double factor = 1;
    TRY(gguf_get_number(source->file, key.text, &factor, err));
    model->rope.attention_factor *= factor;
    if (factor <= 0 || !isnormal((float)model->rope.attention_factor))
        return error_set(err, STATUS_INVALID, "%s: \"%s\" must be a positive number, not %g",
                         source->file->path, key.text, factor);
    return STATUS_OK;
}

static enum status read_rope_divisors(const struct checkpoint *checkpoint,
                                      struct model_description *model, struct error *err)
{
    const struct stored_tensor *tensor = checkpoint_find(checkpoint, GGUF_ROPE_DIVISORS);
    if (tensor == NULL || model->rope.kind == ROPE_NONE)
        return STATUS_OK;
    if (tensor->offset_bytes == (uint64_t)tensor->file->opened.st_size)
        return STATUS_OK; /* Headers alone serve only those who compute nothing. */
    const uint32_t pairs =
        (model->latent.kv_rank != 0 ? model->latent.rope_dim : model->head_dim) / 2;
    bool valid = tensor->rank == 1 && tensor->shape[0] == pairs;
    if (valid)
        TRY(tensor->read(tensor, 0, pairs, model->rope.divisors, err));
    for (uint32_t pair = 0; valid && pair < pairs; pair++)
        valid = isnormal(model->rope.divisors[pair]) && model->rope.divisors[pair] > 0;
    if (!valid)
        return error_set(err, STATUS_CORRUPT,
                         "%s is damaged: the tensor " GGUF_ROPE_DIVISORS
                         " must hold %u positive numbers",
                         tensor->file->path, pairs);
    model->rope.has_divisors = true;
    return STATUS_OK;
}

static void read_biases(const struct gguf_source *source, struct model_config *config)
{
    config->qkv_bias =
        gguf_layer_has(source, 0, "attn_q.bias") || gguf_layer_has(source, 0, "attn_qkv.bias");
    config->attention_out_bias = gguf_layer_has(source, 0, "attn_output.bias");
    config->mlp_bias = gguf_layer_has(source, 0, "ffn_up.bias");
}

static enum status read_family(const struct gguf_source *source, config_reader *reader,
                               struct model_config *config, struct error *err)
{
    json_t *json = json_object();
    if (json == NULL)
        return error_no_memory(err);
    enum status status = gguf_translate_keys(source, json, err);
    if (status == STATUS_OK && reader(json, config, err) != STATUS_OK) {
        gguf_restore_keys(source, err);
        status = error_prefix(err, "%s", source->file->path);
    }
    json_decref(json);
    return status;
}

static enum status read_standard_keys(const struct gguf_source *source, config_reader *reader,
                                      struct model_config *config, struct error *err)
{
    TRY(read_family(source, reader, config, err));
    TRY(check_attention(source, &config->description, err));
    TRY(read_windows(source, config, err));
    TRY(read_rope_amplitude(source, &config->description, err));
    TRY(read_rope_divisors(source->checkpoint, &config->description, err));
    return gguf_read_end_tokens(source->file, config, err);
}

static enum status read_exact_config(const struct gguf_source *source, const char *text,
                                     config_reader *reader, struct model_config *config,
                                     struct error *err)
{
    json_t *json = NULL;
    const struct family *family = NULL;
    TRY(json_parse("its JSON", text, strlen(text), &json, err));
    json_object_del(json, "quantization_config"); /* Each tensor has its own type. */
    json_object_del(json, "compression_config");
    const enum status status = reader(json, config, err);
    json_decref(json);
    TRY(status);
    TRY(family_find(config->family, &family, err));
    if (strcmp(gguf_architecture_of(family)->name, source->architecture->name) != 0)
        return error_set(err, STATUS_CORRUPT, "it describes %s, but the architecture is %s",
                         config->family, source->architecture->name);
    return STATUS_OK;
}

static enum status read_config(const struct gguf_source *source, config_reader *reader,
                               struct model_config *config, struct error *err)
{
    const struct gguf *file = source->file;
    int64_t version = 0;
    const char *exact = NULL;
    TRY(gguf_get_integer(file, GGUF_FORMAT_VERSION_KEY, 1, UINT32_MAX, &version, err));
    if (version > GGUF_FORMAT_VERSION)
        return error_set(err, STATUS_UNSUPPORTED,
                         "%s was written by a newer shoal, in its format %u; this one reads up to "
                         "%d, so upgrade it",
                         file->path, (uint32_t)version, GGUF_FORMAT_VERSION);
    if (version > 0)
        TRY(gguf_get_string(file, GGUF_EXACT_CONFIG_KEY, &exact, err));
    if (exact == NULL)
        TRY(read_standard_keys(source, reader, config, err));
    else if (read_exact_config(source, exact, reader, config, err) != STATUS_OK)
        return error_prefix(err, "%s: " GGUF_EXACT_CONFIG_KEY, file->path);
    read_biases(source, config);
    config->is_gguf = true;
    config->interleaved_rope |= source->architecture->interleaves_heads;
    gguf_note_layouts(source->checkpoint, source->architecture->family, config);
    return STATUS_OK;
}

enum status gguf_config_read(const char *path, config_reader *reader, struct model_config *out,
                             struct error *err)
{
    struct path first;
    struct gguf *file = NULL;
    struct checkpoint *checkpoint = NULL;
    TRY(gguf_first_part(path, &first, err));
    TRY(gguf_open(first.text, &file, err));
    struct gguf_source source = {.file = file};
    enum status status = gguf_check_place(file, err);
    if (status == STATUS_OK)
        status = read_architecture(&source, err);
    if (status == STATUS_OK)
        status = checkpoint_open_headers(first.text, &checkpoint, err);
    source.checkpoint = checkpoint;
    if (status == STATUS_OK)
        status = read_config(&source, reader, out, err);
    checkpoint_close(checkpoint);
    gguf_close(file);
    return status;
}
