/* fingerprint.c: one SHA-256 over length-prefixed fields. */
#include "model/load/fingerprint.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/gguf_path.h"
#include "base/macros.h"
#include "model/load/file_digest.h"
#include "model/quantise/calibration.h"
#include "model/quantise/overrides.h"
#include "model/quantise/rounding.h"

_Static_assert((int)MODEL_FINGERPRINT_BYTES == (int)SHA256_BYTES, "a fingerprint is a SHA-256");

static void add_text(struct sha256 *hash, const char *text)
{
    sha256_field(hash, text, strlen(text));
}

/* A new quantiser gives other weights, so its version is part of the recipe. */
static void add_quantisation(struct sha256 *hash, const struct quantisation *quant)
{
    const uint32_t override_count = quant->overrides != NULL ? quant->overrides->count : 0;
    const bool searches = quantisation_searches(quant);
    char recipe[64];
    const size_t length =
        (size_t)snprintf(recipe, sizeof recipe, "%s %d%s", recipe_names[quant->recipe],
                         LAYOUT_VERSION, quant->for_gguf ? " gguf" : "");
    if (searches)
        snprintf(recipe + length, sizeof recipe - length, " %d %u %d", ROUNDING_VERSION,
                 override_count, quant->calibration != NULL);
    add_text(hash, recipe);
    for (uint32_t i = 0; i < override_count; i++) {
        add_text(hash, quant->overrides->items[i].pattern);
        add_text(hash, layout_name(quant->overrides->items[i].layout));
    }
    if (searches && quant->calibration != NULL) {
        size_t size_bytes = 0;
        const void *bytes = calibration_bytes(quant->calibration, &size_bytes);
        sha256_field(hash, bytes, size_bytes);
    }
}

/* An absent file adds an empty field. */
static enum status add_file(struct sha256 *hash, const char *folder, const char *name,
                            const struct model_options *options, struct error *err)
{
    struct path path;
    char hex[SHA256_HEX_BYTES] = "";
    int fd = -1;
    uint64_t size_bytes = 0;
    TRY(path_join(&path, folder, name, err));
    enum status status = file_open_regular(path.text, &fd, &size_bytes, err);
    if (status == STATUS_OK) {
        status = file_digest(fd, path.text, options, hex, err);
        close(fd);
    }
    add_text(hash, hex);
    return fd < 0 && status == STATUS_NOT_FOUND ? STATUS_OK : status;
}

enum status fingerprint_compute(const char *folder, const struct checkpoint *checkpoint,
                                const struct model_options *options,
                                uint8_t fingerprint[MODEL_FINGERPRINT_BYTES], struct error *err)
{
    /* Not generation_config.json: it changes no logit, and editing it should cost no rebuild. */
    static const char *const names[] = {"config.json", "tokenizer.json", "tokenizer_config.json"};
    struct sha256 hash;
    sha256_init(&hash);
    add_text(&hash, "shoal fingerprint 1");

    if (options->quantise)
        add_quantisation(&hash, &options->quant);
    else
        add_text(&hash, "");

    const bool self_contained = gguf_path_is_model(folder);
    for (size_t i = 0; !self_contained && i < COUNT_OF(names); i++)
        TRY(add_file(&hash, folder, names[i], options, err));
    if (checkpoint->side_file != NULL)
        TRY(add_file(&hash, folder, checkpoint->side_file, options, err));
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        char hex[SHA256_HEX_BYTES];
        TRY(file_digest(checkpoint->files[i].fd, checkpoint->files[i].path, options, hex, err));
        add_text(&hash, hex);
    }
    sha256_final(&hash, fingerprint);
    return STATUS_OK;
}

void fingerprint_add_kv_type(uint8_t fingerprint[MODEL_FINGERPRINT_BYTES], enum kv_type type)
{
    if (type == KV_F16)
        return;
    struct sha256 hash;
    sha256_init(&hash);
    add_text(&hash, "shoal fingerprint with a KV type 1");
    sha256_field(&hash, fingerprint, MODEL_FINGERPRINT_BYTES);
    add_text(&hash, kv_type_names[type]);
    sha256_final(&hash, fingerprint);
}
