/* quantised.c: walks a checkpoint for the tensors that mark a quantised matrix. */
#include "model/load/quantised/quantised.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "base/macros.h"
#include "model/load/quantised/module.h"

#define BAND_BYTES (16 * MIB)
#define METHOD(name) (1U << QUANT_##name)
#define BYTE_METHODS (METHOD(FP8) | METHOD(COMPRESSED_TENSORS))

struct quantised_parts {
    struct stored_tensor *tensors; /* As the files list them. Only the claimed still have names. */
    size_t tensor_count;
    struct band_reader *bands[BAND_USE_COUNT];
};

static const struct mark {
    const char *ending;        /* What follows the stem in the name of one of its parts, */
    const char *weight_ending; /* and in the name of the weights. */
    uint32_t methods;
    module_reader *describe;
} marks[] = {
    {".qweight", ".weight", METHOD(GPTQ), gptq_describe},
    {".qweight", ".weight", METHOD(AWQ), awq_describe},
    {".weight_packed", ".weight", METHOD(COMPRESSED_TENSORS), packed_rows_describe},
    {".SCB", ".weight", METHOD(BITSANDBYTES), bitsandbytes_int8_describe},
    {NF4_STATE_ENDING, ".weight", METHOD(BITSANDBYTES), bitsandbytes_4bit_describe},
    {FP4_STATE_ENDING, ".weight", METHOD(BITSANDBYTES), bitsandbytes_4bit_describe},
    {"_scale_inv", "", BYTE_METHODS, byte_rows_describe},
    {"_scale", "", BYTE_METHODS, byte_rows_describe},
};

/* Of activations and of the KV cache, which shoal rounds in its own ways. */
static const char *const spare_endings[] = {
    ".input_scale",  ".input_scale_ub",    ".input_zero_point", "activation_scale",
    ".output_scale", ".output_zero_point", ".q_scale",          ".q_zero_point",
    ".k_scale",      ".k_zero_point",      ".v_scale",          ".v_zero_point",
    ".kv_scale",     ".prob_scale",
};

struct join {
    struct module module;
    struct stored_tensor *tensors; /* The matrices so far; in the end, the unclaimed too. */
    size_t count;
};

static bool is_spare(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(spare_endings); i++)
        if (name_ends_with(name, spare_endings[i]))
            return true;
    return false;
}

static const struct mark *find_mark(const char *name, uint32_t methods)
{
    for (const struct mark *mark = marks; mark < marks + COUNT_OF(marks); mark++)
        if ((mark->methods & methods) != 0 && name_ends_with(name, mark->ending))
            return mark;
    return NULL;
}

/* Otherwise the planner would only say that the weights are missing. */
static enum status check_no_foreign(const struct checkpoint *checkpoint, enum quant_method method,
                                    struct error *err)
{
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        const struct mark *mark = find_mark(name, UINT32_MAX);
        if (mark != NULL && mark->weight_ending[0] != '\0' && find_mark(name, 1U << method) == NULL)
            return error_set(err, STATUS_INVALID,
                             "the checkpoint has the quantised tensor %.200s, but no settings for "
                             "its format; restore config.json's \"quantization_config\", or "
                             "quantize_config.json",
                             name);
    }
    return STATUS_OK;
}

static enum status add_matrix(struct join *join, const char *name, const struct mark *mark)
{
    struct module *module = &join->module;
    const size_t stem_length = strlen(name) - strlen(mark->ending);
    if (stem_length > MODULE_MAX_STEM)
        return STATUS_OK; /* No model has it, as the planner will say. */
    snprintf(module->stem, sizeof module->stem, "%.*s", (int)stem_length, name);
    module->is_first = join->count == 0;
    struct coded_matrix matrix = {0};
    TRY(mark->describe(module, &matrix));
    if (matrix.fetch == NULL)
        return STATUS_OK;
    struct stored_tensor *tensor = &join->tensors[join->count];
    TRY(coded_present(&matrix, tensor, module->err));
    join->count++;
    if (asprintf(&tensor->name, "%s%s", module->stem, mark->weight_ending) >= 0)
        return STATUS_OK;
    tensor->name = NULL;
    return error_no_memory(module->err);
}

static enum status add_matrices(struct join *join)
{
    const struct module *module = &join->module;
    const uint32_t methods = 1U << module->settings.method;
    for (size_t i = 0; i < module->checkpoint->tensor_count; i++) {
        const char *name = module->checkpoint->tensors[i].name;
        const struct mark *mark = find_mark(name, methods);
        if ((methods & BYTE_METHODS) != 0 && is_spare(name))
            module->claimed[i] = true;
        else if (mark != NULL && !module->claimed[i])
            TRY(add_matrix(join, name, mark));
    }
    return STATUS_OK;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct stored_tensor *)a)->name, ((const struct stored_tensor *)b)->name);
}

static enum status check_unique(const struct join *join)
{
    const struct module *module = &join->module;
    qsort(join->tensors, join->count, sizeof *join->tensors, compare_names);
    for (size_t i = 0; i < join->count; i++) {
        const struct stored_tensor *tensor = &join->tensors[i];
        const struct stored_tensor *other = checkpoint_find(module->checkpoint, tensor->name);
        if ((other != NULL && !module->claimed[other - module->checkpoint->tensors]) ||
            (i > 0 && compare_names(tensor - 1, tensor) == 0))
            return error_set(module->err, STATUS_INVALID,
                             "the checkpoint has %s in two forms; download or export it again",
                             tensor->name);
    }
    return STATUS_OK;
}

static void warn_of_floats(const struct join *join)
{
    const struct stored_tensor *first = NULL;
    size_t count = 0;
    for (size_t i = join->count; i-- > 0;) {
        if (join->tensors[i].pack_rows == NULL) {
            first = &join->tensors[i];
            count++;
        }
    }
    if (first != NULL)
        log_warn("%zu quantised matrices, such as %s, have groups that are uneven or no multiple "
                 "of 16 columns (32 for FP8, NF4 and FP4); without --quant they keep their values "
                 "in F32, at 4 bytes a weight",
                 count, first->name);
}

static void replace_tensors(struct checkpoint *checkpoint, struct join *join,
                            struct quantised_parts *parts)
{
    parts->tensors = checkpoint->tensors;
    parts->tensor_count = checkpoint->tensor_count;
    for (size_t i = 0; i < parts->tensor_count; i++) {
        if (join->module.claimed[i])
            continue;
        join->tensors[join->count++] = parts->tensors[i];
        parts->tensors[i].name = NULL;
    }
    qsort(join->tensors, join->count, sizeof *join->tensors, compare_names);
    checkpoint->tensors = join->tensors;
    checkpoint->tensor_count = join->count;
    checkpoint->parts = parts;
}

static enum status find_matrices(struct join *join, struct quantised_parts *parts)
{
    if (parts == NULL || join->tensors == NULL || join->module.claimed == NULL)
        return error_no_memory(join->module.err);
    for (enum band_use use = 0; use < BAND_USE_COUNT; use++) {
        parts->bands[use] = band_reader_create(use == BAND_CODES ? BAND_BYTES : BAND_BYTES / 8);
        if (parts->bands[use] == NULL)
            return error_no_memory(join->module.err);
    }
    join->module.bands = parts->bands;
    TRY(add_matrices(join));
    return check_unique(join);
}

enum status quantised_join(struct checkpoint *checkpoint, const struct model_config *config,
                           struct error *err)
{
    TRY(check_no_foreign(checkpoint, config->quantisation.method, err));
    if (config->quantisation.method == QUANT_NONE)
        return STATUS_OK;
    struct quantised_parts *parts = calloc(1, sizeof *parts);
    struct join join = {
        .module = {checkpoint, config, config->quantisation, .err = err,
                   .claimed = calloc(checkpoint->tensor_count, sizeof(bool))},
        .tensors = calloc(checkpoint->tensor_count, sizeof *join.tensors), /* Each claims one. */
    };
    const enum status status = find_matrices(&join, parts);
    if (status == STATUS_OK) {
        warn_of_floats(&join);
        checkpoint->side_file = join.count != 0 ? config->quantisation.side_file : NULL;
        replace_tensors(checkpoint, &join, parts);
    } else {
        for (size_t i = 0; i < join.count; i++) {
            free(join.tensors[i].name);
            free(join.tensors[i].details);
        }
        free(join.tensors);
        quantised_parts_free(parts);
    }
    free(join.module.claimed);
    return status;
}

void quantised_parts_free(struct quantised_parts *parts)
{
    if (parts == NULL)
        return;
    for (enum band_use use = 0; use < BAND_USE_COUNT; use++)
        band_reader_destroy(parts->bands[use]);
    for (size_t i = 0; i < parts->tensor_count; i++)
        free(parts->tensors[i].name);
    free(parts->tensors);
    free(parts);
}
