/* reference_logits.c: runs a tiny checkpoint on the tokens that transformers was given. */
#include "reference_logits.h"

#include <math.h>
#include <stdio.h>

#include "base/json.h"
#include "base/macros.h"
#include "folders.h"
#include "model/forward.h"

enum {
    TOKEN_COUNT = 300,
    BLOCK_COUNT = DIV_UP(TOKEN_COUNT, KV_BLOCK_TOKENS),
};

/* A mixture under --quant has a reference of its own, from transformers running those weights. */
static struct path reference_file(const char *name, const struct model_weights *weights,
                                  const char *stem, const char *ending)
{
    const enum layout layout = weights->output.layout;
    const struct path folder = tiny_model(name);
    struct path path;
    struct error err;
    assert_ok(
        path_format(&path, &err, "%s/%s_%s.%s", folder.text, stem, layout_name(layout), ending),
        err);
    if (!file_is_regular(path.text))
        assert_ok(path_format(&path, &err, "%s/%s.%s", folder.text, stem, ending), err);
    return path;
}

static struct difference compare_rows(const char *path, const json_t *positions,
                                      const struct forward_result *result, uint32_t vocab_size)
{
    struct bytes file;
    struct error err;
    assert_ok(file_read(path, MIB, &file, &err), err);
    ck_assert_uint_eq(file.size, json_array_size(positions) * vocab_size * sizeof(float));
    const float *expected = (const float *)file.data;
    double max = 0;
    double error_squares = 0;
    double squares = 0;
    for (size_t row = 0; row < json_array_size(positions); row++) {
        json_int_t position = json_integer_value(json_array_get(positions, row));
        for (uint32_t id = 0; id < vocab_size; id++, expected++) {
            double error = result->values[position * result->stride + id] - *expected;
            max = fmax(max, fabs(error));
            error_squares += error * error;
            squares += *expected * *expected;
        }
    }
    bytes_free(&file);
    ck_assert(isfinite(error_squares) && squares > 0);
    return (struct difference){max, sqrt(error_squares / squares)};
}

struct difference compare_with_reference(struct backend *backend, const char *name,
                                         const char *label, const struct model_weights *weights)
{
    struct path path = reference_file(name, weights, "reference", "json");
    struct error err;
    json_t *reference = NULL;
    assert_ok(json_read_file(path.text, MIB, &reference, &err), err);
    const uint32_t count = json_array_size(json_member(reference, "tokens"));
    uint32_t tokens[TOKEN_COUNT];
    uint32_t blocks[BLOCK_COUNT];
    ck_assert_uint_le(count, TOKEN_COUNT);
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = json_integer_value(json_array_get(json_member(reference, "tokens"), i));
    for (uint32_t i = 0; i < BLOCK_COUNT; i++)
        blocks[i] = BLOCK_COUNT - 1 - i;

    struct forward *forward = NULL;
    const struct forward_options options = {
        .max_rows = TOKEN_COUNT, .max_logit_rows = TOKEN_COUNT, .kv_block_count = BLOCK_COUNT};
    assert_ok(forward_create(backend, weights, &options, &forward, &err), err);
    const struct forward_sequence sequence = {
        .tokens = tokens, .token_count = count, .logit_count = count, .blocks = blocks};
    const struct forward_step step = {.sequences = &sequence, .sequence_count = 1};
    struct forward_result result;
    forward_submit(forward, &step);
    assert_ok(forward_collect(forward, &result, &err), err);

    path = reference_file(name, weights, "reference_logits", "f32");
    struct difference difference = compare_rows(path.text, json_member(reference, "positions"),
                                                &result, weights->description.vocab_size);
    printf("%-15s %-20s largest error %.4f, relative RMS %.5f\n", name, label, difference.max,
           difference.relative_rms);
    forward_destroy(forward);
    json_decref(reference);
    return difference;
}
