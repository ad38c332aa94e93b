/* planner.c: see planner.h. */
#include "model/load/planner.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/macros.h"
#include "model/load/gguf/names.h"
#include "model/quantise/calibration.h"
#include "model/quantise/overrides.h"

enum {
    SHAPE_TEXT_BYTES = 24 * TENSOR_MAX_RANK,
};

struct name name_of(const char *format, ...)
{
    struct name name;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(name.text, sizeof name.text, format, arguments);
    va_end(arguments);
    assert(length < NAME_BYTES);
    return name;
}

enum status planner_start(struct planner *planner, const struct checkpoint *checkpoint,
                          const struct model_options *options, const struct model_config *config,
                          struct error *err)
{
    *planner = (struct planner){
        .checkpoint = checkpoint,
        .options = options,
        .config = config,
        .share = options->share != NULL ? *options->share : model_share_whole(&config->description),
        .config_name = config->is_gguf ? "the file's metadata" : "config.json",
        .err = err,
    };
    TRY(model_share_check(&config->description, &planner->share, err));
    TRY(family_find(config->family, &planner->family, err));
    if (config->is_gguf) {
        planner->renamed = gguf_family(planner->family);
        planner->family = &planner->renamed;
    }
    const struct tensor_names *names = planner->family->names;
    const bool bare = checkpoint_find(checkpoint, name_of("%s.weight", names->final_norm).text);
    planner->prefix = bare ? "" : names->prefix;
    return STATUS_OK;
}

struct name planner_layer_stem(const struct planner *planner, uint32_t layer)
{
    return name_of("%s%s.%u.", planner->prefix, planner->family->names->layers, layer);
}

bool planner_has_layer(const struct planner *planner, uint32_t layer)
{
    return layer >= planner->share.layers.begin && layer < planner->share.layers.end;
}

struct range planner_rows_in(const struct planner *planner, uint32_t layer, struct range rows)
{
    return planner_has_layer(planner, layer) ? rows : (struct range){0, 0};
}

bool planner_has_tensor(const struct planner *planner, struct name name)
{
    return checkpoint_find(planner->checkpoint, name.text) != NULL;
}

static void format_shape(const uint64_t *shape, uint32_t rank, char text[SHAPE_TEXT_BYTES])
{
    text[0] = '\0';
    for (uint32_t i = 0; i < rank; i++) {
        size_t used = strlen(text);
        snprintf(text + used, SHAPE_TEXT_BYTES - used, "%s%" PRIu64, i > 0 ? ", " : "", shape[i]);
    }
}

static enum status check_shape(const struct planner *planner, const struct stored_tensor *tensor,
                               struct tensor_shape shape)
{
    const uint64_t sizes[] = {shape.stack, shape.rows, shape.columns};
    const uint64_t *expected = shape.stack != 0 ? sizes : sizes + 1;
    const uint32_t rank = 1U + (shape.stack != 0) + (shape.columns != 0);
    if (tensor->rank == rank && memcmp(tensor->shape, expected, rank * sizeof *sizes) == 0)
        return STATUS_OK;
    char found[SHAPE_TEXT_BYTES];
    char wanted[SHAPE_TEXT_BYTES];
    format_shape(tensor->shape, tensor->rank, found);
    format_shape(expected, rank, wanted);
    return error_set(planner->err, STATUS_INVALID,
                     "the tensor %s has the shape [%s], but %s calls for [%s]", tensor->name, found,
                     planner->config_name, wanted);
}

static void mark_used(struct planner *planner, const struct stored_tensor *tensor)
{
    if (planner->used != NULL)
        planner->used[tensor - planner->checkpoint->tensors] = true;
}

enum status planner_take(struct planner *planner, struct name name, struct tensor_shape shape,
                         const struct stored_tensor **out)
{
    const struct stored_tensor *tensor = checkpoint_find(planner->checkpoint, name.text);
    if (tensor == NULL)
        return error_set(planner->err, STATUS_INVALID,
                         "the checkpoint lacks the tensor %s, which %s calls for", name.text,
                         planner->config_name);
    if (tensor->read == NULL)
        return error_set(
            planner->err, STATUS_UNSUPPORTED,
            "the tensor %s has the type %s; only F32, F16 and BF16 are supported, and "
            "F8_E4M3 with %s_scale_inv, or another quantised type with its scales, under "
            "a \"quantization_config\"",
            name.text, tensor->type, name.text);
    TRY(check_shape(planner, tensor, shape));
    mark_used(planner, tensor);
    *out = tensor;
    return STATUS_OK;
}

static struct layout_choice choice_of(const struct planner *planner)
{
    const struct model_options *options = planner->options;
    return (struct layout_choice){planner->config, planner->family,
                                  options->quantise ? &options->quant : NULL};
}

/* Empty if no norm comes straight before that matrix. */
static struct name input_norm_stem(const struct planner *planner, struct matrix_place place)
{
    const struct tensor_names *names = planner->family->names;
    const struct name layer = planner_layer_stem(planner, place.layer);
    if (place.role == ROLE_QUERY && planner->config->description.latent.query_rank != 0)
        return name_of("%s%s", layer.text, planner->family->latent_names->query_norm);
    switch (place.role) {
    case ROLE_QUERY:
    case ROLE_KEY:
    case ROLE_VALUE:
    case ROLE_QUERY_DOWN:
    case ROLE_KV_DOWN:
        return name_of("%s%s", layer.text, names->norms[NORM_ATTENTION]);
    case ROLE_GATE:
    case ROLE_UP:
    case ROLE_EXPERT_GATE:
    case ROLE_EXPERT_UP:
        return name_of("%s%s", layer.text, names->norms[NORM_MLP]);
    case ROLE_OUTPUT:
        return name_of("%s%s", planner->prefix, names->final_norm);
    default:
        return (struct name){""};
    }
}

/* A norm of the wrong shape is refused when its own turn comes. */
static void find_input_norm(const struct planner *planner, struct pack_entry *entry)
{
    const struct name stem = input_norm_stem(planner, entry->place);
    for (size_t i = 0; stem.text[0] != '\0' && i < COUNT_OF(entry->input_norm); i++) {
        const struct stored_tensor *tensor = checkpoint_find(
            planner->checkpoint, name_of("%s.%s", stem.text, i == 0 ? "weight" : "bias").text);
        if (tensor != NULL && tensor->read != NULL && tensor->rank == 1 &&
            tensor->shape[0] == entry->columns)
            entry->input_norm[i] = tensor;
    }
}

void planner_place(const struct planner *planner, struct pack_entry *entry,
                   struct matrix_place place)
{
    const struct layout_choice choice = choice_of(planner);
    entry->place = place;
    entry->layout = layout_choice_of(&choice, place, entry->source->layout);
    /* Turned over, a checkpoint's scales would no longer be shared along a row. */
    if (entry->transposed && layout_has_parameters(entry->layout))
        entry->layout = LAYOUT_F32;
    if (choice.quant == NULL)
        return;
    entry->searched = quantisation_searches(choice.quant);
    entry->inputs = calibration_inputs(choice.quant->calibration, place);
    if (entry->searched && entry->inputs == NULL && !layout_is_float(entry->layout))
        find_input_norm(planner, entry);
}

static void note_choice(struct planner *planner, const struct pack_entry *entry)
{
    const struct layout_choice choice = choice_of(planner);
    if (choice.quant == NULL || entry->matrix == NULL)
        return;
    planner->matched_overrides |=
        overrides_matching(choice.quant->overrides, layout_choice_traits(&choice), entry->place);
    if (layout_is_float(entry->source->layout) || layout_is_float(entry->layout))
        return;
    if (entry->layout != entry->source->layout)
        planner->rounded_again_count++;
    else if (entry->layout != layout_choice_of(&choice, entry->place, LAYOUT_F32))
        planner->kept_count++;
}

enum status planner_review(const struct planner *planner)
{
    const struct quantisation *quant = choice_of(planner).quant;
    if (quant == NULL)
        return STATUS_OK;
    for (uint32_t i = 0; quant->overrides != NULL && i < quant->overrides->count; i++)
        if ((planner->matched_overrides >> i & 1U) == 0)
            return error_set(planner->err, STATUS_INVALID,
                             "the pattern '%s' matches no matrix that this model can quantise; "
                             "try attention, mlp, experts, embedding, output, or a name such as "
                             "blk.0.ffn_down",
                             quant->overrides->items[i].pattern);
    const char *name = recipe_names[quant->recipe];
    if (planner->kept_count != 0)
        log_warn("%u matrices keep their types: they are quantised already, and no larger than %s "
                 "would make them",
                 planner->kept_count, name);
    if (planner->rounded_again_count != 0)
        log_warn("%u matrices are quantised already, and %s rounds them a second time; the "
                 "unquantised model would give a better result",
                 planner->rounded_again_count, name);
    return STATUS_OK;
}

static uint64_t bytes_of(const struct pack_entry *entry)
{
    return entry->matrix != NULL ? layout_matrix_bytes(entry->layout, entry->rows, entry->columns)
                                 : ROUND_UP(entry->rows, TILE_ROWS) * sizeof(float);
}

static void append(struct planner *planner, struct pack_entry entry, struct range kept)
{
    struct pack_plan *plan = planner->plan;
    plan->whole_size_bytes += bytes_of(&entry);
    if (range_is_empty(kept))
        return;
    entry.skipped_rows = kept.begin;
    entry.rows = MIN_OF(kept.end, entry.rows) - kept.begin;
    entry.size_bytes = bytes_of(&entry);
    assert(entry.size_bytes % MATRIX_ALIGNMENT == 0);
    entry.offset_bytes = plan->size_bytes;
    plan->entries[plan->entry_count++] = entry;
    plan->size_bytes += entry.size_bytes;
    const uint64_t first_row = (uint64_t)entry.first_row + kept.begin;
    const uint64_t facts[] = {first_row,        entry.rows,   entry.columns,
                              entry.transposed, entry.layout, entry.size_bytes};
    plan->checksum = XXH3_64bits_withSeed(facts, sizeof facts, plan->checksum);
    plan->checksum =
        XXH3_64bits_withSeed(entry.source->name, strlen(entry.source->name), plan->checksum);
}

void planner_append(struct planner *planner, struct pack_entry entry, struct range kept)
{
    note_choice(planner, &entry);
    append(planner, entry, kept);
    if (entry.matrix == NULL || entry.source->column_order == NULL || !pack_entry_is_copied(&entry))
        return;
    const struct pack_entry order = {
        .source = entry.source, .rows = entry.columns, .column_order = &entry.matrix->column_order};
    append(planner, order, (struct range){0, range_is_empty(kept) ? 0 : entry.columns});
}

enum status planner_add_vector(struct planner *planner, struct name name, uint32_t size,
                               struct range kept, const float **vector)
{
    struct pack_entry entry = {.rows = size, .vector = vector};
    TRY(planner_take(planner, name, (struct tensor_shape){.rows = size}, &entry.source));
    planner_append(planner, entry, kept);
    return STATUS_OK;
}

enum status planner_add_matrix(struct planner *planner, struct name stem, struct matrix_place place,
                               uint32_t rows, uint32_t columns, struct range kept,
                               struct packed_matrix *matrix)
{
    struct pack_entry entry = {.rows = rows, .columns = columns, .matrix = matrix};
    TRY(planner_take(planner, name_of("%s.weight", stem.text),
                     (struct tensor_shape){0, rows, columns}, &entry.source));
    planner_place(planner, &entry, place);
    planner_append(planner, entry, kept);
    return STATUS_OK;
}
