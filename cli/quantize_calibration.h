/* quantize_calibration.h: the two steps of `shoal quantize --calibration`. */
#pragma once

#include "model/load/model.h"
#include "model/quantise/calibration.h"
#include "text/tokenizer.h"

enum {
    CALIBRATION_MIN_TOKENS = 64,
    CALIBRATION_DEFAULT_TOKENS = 65536,
};

struct calibration_request {
    const char *file;
    uint32_t max_tokens;
    uint64_t memory_bytes; /* 0 for the default. */
};

/* Appends the text's first windows, end to end, to tokens that the caller frees. */
enum status calibration_read_text(const struct calibration_request *request,
                                  const struct tokenizer *tokenizer,
                                  const struct model_description *model, struct token_ids *tokens,
                                  struct error *err);

/* Runs the model, as it is stored, over those tokens. Of the options it takes the cache and the
 * threads. The caller releases *out with calibration_destroy(), after a failure too. */
enum status calibration_run(const struct calibration_request *request, const char *source,
                            const struct model_options *options, const struct token_ids *tokens,
                            struct calibration **out, struct error *err);
