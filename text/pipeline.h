/* pipeline.h: a list of steps that rewrite text and cut it into pieces. A tokenizer's normaliser,
 * pre-tokeniser and decoder are each one. All text here is valid UTF-8. */
#pragma once

#include "base/error.h"
#include "text/pattern.h"
#include "text/span.h"
#include "text/unicode.h"

enum {
    PIPELINE_MAX_STEPS = 64,
    /* Steps may grow a text by this factor and these bytes, up to the last limit. Replacements
     * compound, so a few would otherwise make gigabytes of one letter. NFKC needs a factor of 11.
     */
    PIPELINE_MAX_GROWTH = 64,
    PIPELINE_GROWTH_BYTES = 4096,
    PIPELINE_MAX_TEXT_BYTES = 1 << 30
};

enum step_kind {
    STEP_NORMAL_FORM,
    STEP_LOWERCASE,
    STEP_STRIP_LEFT,
    STEP_STRIP_RIGHT,
    STEP_PREPEND,
    STEP_ENSURE_PREFIX,       /* Prepends, unless the piece starts so already. */
    STEP_ENSURE_FIRST_PREFIX, /* The same, only for the piece that starts the whole text. */
    STEP_REPLACE,
    STEP_SPELL_BYTES, /* In the byte-level alphabet. */
    STEP_SPLIT
};

/* What a split does with each match. */
enum split_behavior {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT,
    SPLIT_CONTIGUOUS /* Isolates each run of matches. */
};

/* A step, as a loader describes it. Only the fields that its kind uses are read. */
struct step_spec {
    enum step_kind kind;
    enum unicode_form form;
    struct span content; /* What is prepended, or replaces each match. */
    struct span pattern;
    bool is_regex;
    enum split_behavior behavior;
    bool invert; /* A split takes what lies between the matches as its matches. */
};

struct step {
    enum step_kind kind;
    enum unicode_form form;
    struct bytes content;
    struct pattern *pattern;
    enum split_behavior behavior;
    bool invert;
};

/* Starts as {0}. Once built, any number of threads may run it. */
struct pipeline {
    struct step steps[PIPELINE_MAX_STEPS];
    size_t step_count;
};

/* Working memory that one thread reuses between runs. Starts as {0}. */
struct pipeline_scratch {
    struct bytes outputs[PIPELINE_MAX_STEPS];
    struct pattern_scratch patterns;
};

struct piece {
    struct span text;
    bool starts_text; /* Nothing of the whole text comes before it. */
};

static inline struct piece piece_slice(struct piece piece, size_t start, size_t end)
{
    return (struct piece){span_slice(piece.text, start, end), piece.starts_text && start == 0};
}

/* The piece is valid during the call. A failure ends the run, which returns it. */
typedef enum status piece_sink(void *context, struct piece piece, struct error *err);

/* Copies what it needs of the spec. Fails as pattern_create() does, or for too many steps. */
enum status pipeline_add(struct pipeline *pipeline, struct step_spec spec, struct error *err);
void pipeline_free(struct pipeline *pipeline);

/* Hands each non-empty resulting piece to the sink, in order, as soon as it is known. */
enum status pipeline_run(const struct pipeline *pipeline, struct piece piece,
                         struct pipeline_scratch *scratch, piece_sink *sink, void *context,
                         struct error *err);

/* Runs the pipeline, and appends its pieces to *out. */
enum status pipeline_rewrite(const struct pipeline *pipeline, struct span text,
                             struct pipeline_scratch *scratch, struct bytes *out,
                             struct error *err);

void pipeline_scratch_free(struct pipeline_scratch *scratch);
