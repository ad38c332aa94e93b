/* calibration.c: runs the text through a recorder, then tempers each tap's sums and factors them.
 */
#include "model/quantise/calibration.h"

#include <math.h>
#include <stdlib.h>

#include "base/progress.h"
#include "model/forward.h"
#include "model/quantise/input_recorder.h"
#include "model/quantise/lane_kernels.h"

enum {
    STEP_TOKENS = 256
};

#define DEFAULT_MEMORY_BYTES ((uint64_t)2 * GIB)
#define LEAST_DAMPING 0.1F /* Of a typical square. Less fits the text too closely. */
#define DAMPING_ROWS 64.0F

struct calibration {
    struct input_taps taps;
};

struct reading {
    const struct calibration_options *options;
    struct thread_pool *pool;
    struct backend *backend;
    struct forward *forward;
    uint32_t *blocks;
};

static enum status check_text(const struct model_description *model,
                              const struct calibration_options *options, struct error *err)
{
    if (options->token_count == 0)
        return error_set(err, STATUS_INVALID, "the calibration text has no tokens");
    if (options->context == 0 || options->context > model->max_context)
        return error_set(err, STATUS_OUT_OF_RANGE,
                         "the calibration's context is %u, but must be from 1 to this model's %u",
                         options->context, model->max_context);
    for (size_t i = 0; i < options->token_count; i++)
        if (options->tokens[i] >= model->vocab_size)
            return error_set(err, STATUS_INVALID,
                             "the calibration text has the id %u, but the model has only %u tokens",
                             options->tokens[i], model->vocab_size);
    return STATUS_OK;
}

static enum status start_reading(struct reading *reading, const struct model_weights *weights,
                                 const struct input_taps *taps, struct error *err)
{
    const struct calibration_options *options = reading->options;
    const struct forward_options limits = {
        .max_rows = STEP_TOKENS,
        .max_logit_rows = STEP_TOKENS,
        .kv_block_count =
            (uint32_t)DIV_UP(MIN_OF(options->context, options->token_count), KV_BLOCK_TOKENS),
    };
    reading->blocks = calloc(limits.kv_block_count, sizeof *reading->blocks);
    if (reading->blocks == NULL)
        return error_no_memory(err);
    for (uint32_t i = 0; i < limits.kv_block_count; i++)
        reading->blocks[i] = i;
    TRY(thread_pool_create(MAX_OF(options->thread_count, 1), &reading->pool, err));
    TRY(input_recorder_create(taps, reading->pool, STEP_TOKENS, &reading->backend, err));
    return forward_create(reading->backend, weights, &limits, &reading->forward, err);
}

static enum status read_text(const struct reading *reading, struct error *err)
{
    const struct calibration_options *options = reading->options;
    struct progress progress;
    progress_start(&progress, "calibrating", options->token_count, "tokens");
    enum status status = STATUS_OK;
    for (size_t done = 0; status == STATUS_OK && done < options->token_count;) {
        const uint32_t position = (uint32_t)(done % options->context);
        const uint32_t room = MIN_OF(options->context - position, STEP_TOKENS);
        const uint32_t count = (uint32_t)MIN_OF(options->token_count - done, room);
        /* The last layer skips the tokens that need no logits. */
        const struct forward_sequence sequence = {options->tokens + done, count, position, count,
                                                  reading->blocks};
        struct forward_result result;
        forward_submit(reading->forward, &(struct forward_step){&sequence, 1, NULL});
        status = forward_collect(reading->forward, &result, err);
        done += count;
        progress_update(&progress, done);
    }
    progress_finish(&progress);
    return status;
}

/* A short text shows correlations that are not there, and misses inputs that are. So the fewer its
 * rows, the less the former are believed, and the more every column is taken to matter. */
static void factor_tap(void *context, uint32_t task, uint32_t thread)
{
    (void)thread;
    struct input_tap *tap = (struct input_tap *)context + task;
    const struct input_moments *moments = &tap->moments;
    const float typical = tap->row_count > 0 ? moments_typical_square(moments) : 0;
    if (typical < 0x1p-60F) {
        tap->row_count = 0;
        return;
    }
    const float rows = (float)tap->row_count;
    const float damping = LEAST_DAMPING + DAMPING_ROWS / rows;
    const float belief = rows / (rows + (float)MIN_OF(moments->span, moments->columns));
    for (uint32_t column = 0; column < moments->columns; column++) {
        float *diagonal = moments_diagonal(moments, column);
        for (float *product = moments_row(moments, column); product < diagonal; product++)
            *product *= belief / typical;
        *diagonal = *diagonal / typical + damping;
    }
    for (uint32_t first = 0; moments->span > 1 && first < moments->columns; first += moments->span)
        lane_kernels_best()->factor(moments, first, damping);
}

static enum status factor_taps(struct input_taps *taps, struct thread_pool *pool, struct error *err)
{
    for (size_t i = 0; i < taps->count; i++)
        if (taps->items[i].row_count > 0 &&
            !isfinite(moments_typical_square(&taps->items[i].moments)))
            return error_set(err, STATUS_OUT_OF_RANGE,
                             "the model's activations are not finite on the calibration text");
    const size_t batch = 4 * (size_t)thread_pool_size(pool);
    struct progress progress;
    progress_start(&progress, "solving", taps->count, "matrices");
    for (size_t done = 0; done < taps->count; done += batch) {
        progress_update(&progress, done);
        thread_pool_run(pool, (uint32_t)MIN_OF(taps->count - done, batch), factor_tap,
                        taps->items + done);
    }
    progress_finish(&progress);
    return STATUS_OK;
}

static enum status calibrate(struct input_taps *taps, struct reading *reading,
                             const struct model_weights *weights, struct error *err)
{
    const uint64_t memory_bytes = reading->options->memory_bytes;
    TRY(input_taps_make(taps, weights, memory_bytes != 0 ? memory_bytes : DEFAULT_MEMORY_BYTES,
                        err));
    TRY(start_reading(reading, weights, taps, err));
    TRY(read_text(reading, err));
    return factor_taps(taps, reading->pool, err);
}

enum status calibration_create(const struct model_weights *weights,
                               const struct calibration_options *options, struct calibration **out,
                               struct error *err)
{
    TRY(check_text(&weights->description, options, err));
    struct calibration *calibration = calloc(1, sizeof *calibration);
    if (calibration == NULL)
        return error_no_memory(err);
    struct reading reading = {.options = options};
    const enum status status = calibrate(&calibration->taps, &reading, weights, err);
    forward_destroy(reading.forward);
    backend_destroy(reading.backend);
    thread_pool_destroy(reading.pool);
    free(reading.blocks);
    if (status != STATUS_OK) {
        calibration_destroy(calibration);
        return status;
    }
    *out = calibration;
    return STATUS_OK;
}

void calibration_destroy(struct calibration *calibration)
{
    if (calibration == NULL)
        return;
    input_taps_free(&calibration->taps);
    free(calibration);
}

const struct input_moments *calibration_inputs(const struct calibration *calibration,
                                               struct matrix_place place)
{
    const struct input_tap *tap =
        calibration != NULL ? input_taps_at(&calibration->taps, place) : NULL;
    return tap != NULL && tap->row_count > 0 ? &tap->moments : NULL;
}

const void *calibration_bytes(const struct calibration *calibration, size_t *size_bytes)
{
    *size_bytes = calibration->taps.value_count * sizeof(float);
    return calibration->taps.values;
}
