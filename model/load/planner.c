/* planner.c: see planner.h. */
#include "model/load/planner.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#include "base/macros.h"
#include "model/load/gguf/names.h"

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
    if (planner->used != NULL && tensor != NULL)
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
        return error_set(planner->err, STATUS_UNSUPPORTED,
                         "the tensor %s has the type %s; only F32, F16 and BF16 are supported, and "
                         "F8_E4M3 with %s_scale_inv and an fp8 \"quantization_config\"",
                         name.text, tensor->type, name.text);
    TRY(check_shape(planner, tensor, shape));
    mark_used(planner, tensor);
    mark_used(planner, tensor->scales);
    *out = tensor;
    return STATUS_OK;
}

enum layout planner_layout(const struct planner *planner, const struct stored_tensor *source)
{
    return planner->options->quantise ? planner->options->layout : source->layout;
}

enum layout planner_float_layout(const struct planner *planner, const struct stored_tensor *source)
{
    const enum layout layout = planner_layout(planner, source);
    if (layout_is_float(layout))
        return layout;
    if (layout_is_float(source->layout))
        return source->layout;
    /* Only F32 holds a code times its scale, but beside --quant's integers BF16 is fine enough. */
    return planner->options->quantise && layout_is_integer(layout) ? LAYOUT_BF16 : LAYOUT_F32;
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

enum status planner_add_matrix(struct planner *planner, struct name stem, uint32_t rows,
                               uint32_t columns, struct range kept, struct packed_matrix *matrix)
{
    struct pack_entry entry = {.rows = rows, .columns = columns, .matrix = matrix};
    TRY(planner_take(planner, name_of("%s.weight", stem.text),
                     (struct tensor_shape){0, rows, columns}, &entry.source));
    entry.layout = planner_layout(planner, entry.source);
    planner_append(planner, entry, kept);
    return STATUS_OK;
}
