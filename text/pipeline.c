/* pipeline.c: each step calls the next with every piece it makes, so no list of pieces is kept and
 * a sink can end the work early. The recursion is as deep as the list of steps. */
#include "text/pipeline.h"

#include "base/macros.h"
#include "text/byte_level.h"

struct run {
    const struct pipeline *pipeline;
    struct pipeline_scratch *scratch;
    piece_sink *sink;
    void *context;
    struct error *err;
    size_t max_text_bytes;
};

/* A split in progress: input[start, end) is the piece that may yet grow. */
struct splitter {
    const struct run *run;
    size_t step_index;
    struct piece input;
    size_t start, end;
    bool ends_with_match;
};

static enum status run_from(const struct run *run, size_t step_index, struct piece piece);

enum status pipeline_add(struct pipeline *pipeline, struct step_spec spec, struct error *err)
{
    if (pipeline->step_count == PIPELINE_MAX_STEPS)
        return error_set(err, STATUS_UNSUPPORTED, "more than %d steps are not supported",
                         PIPELINE_MAX_STEPS);
    struct step *step = &pipeline->steps[pipeline->step_count++];
    *step = (struct step){
        .kind = spec.kind, .form = spec.form, .behavior = spec.behavior, .invert = spec.invert};
    if (spec.kind == STEP_REPLACE || spec.kind == STEP_SPLIT)
        TRY(pattern_create(spec.pattern, spec.is_regex, &step->pattern, err));
    return spec.content.size > 0 ? span_append(&step->content, spec.content, err) : STATUS_OK;
}

void pipeline_free(struct pipeline *pipeline)
{
    for (size_t i = 0; i < pipeline->step_count; i++) {
        bytes_free(&pipeline->steps[i].content);
        pattern_destroy(pipeline->steps[i].pattern);
    }
    pipeline->step_count = 0;
}

static bool joins(enum split_behavior behavior, bool after_match, bool is_match)
{
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return is_match && !after_match;
    case SPLIT_MERGED_WITH_NEXT:
        return after_match && !is_match;
    case SPLIT_CONTIGUOUS:
        return after_match == is_match;
    default:
        return false;
    }
}

static enum status release_piece(struct splitter *splitter)
{
    struct piece piece = piece_slice(splitter->input, splitter->start, splitter->end);
    splitter->start = splitter->end;
    return run_from(splitter->run, splitter->step_index + 1, piece);
}

/* Takes the input up to end, which is one match or what lies between two. */
static enum status take_stretch(struct splitter *splitter, size_t end, bool matched)
{
    const struct step *step = &splitter->run->pipeline->steps[splitter->step_index];
    bool is_match = matched != step->invert;
    if (!joins(step->behavior, splitter->ends_with_match, is_match))
        TRY(release_piece(splitter));
    splitter->end = end;
    splitter->ends_with_match = is_match;
    if (is_match && step->behavior == SPLIT_REMOVED)
        splitter->start = end;
    return STATUS_OK;
}

static enum status split(const struct run *run, size_t step_index, struct piece piece)
{
    const struct pattern *pattern = run->pipeline->steps[step_index].pattern;
    struct splitter splitter = {.run = run, .step_index = step_index, .input = piece};
    struct pattern_search search = {.text = piece.text, .scratch = &run->scratch->patterns};
    for (;;) {
        TRY(pattern_next(pattern, &search, run->err));
        size_t gap_end = search.found ? search.start : piece.text.size;
        if (gap_end > splitter.end)
            TRY(take_stretch(&splitter, gap_end, false));
        if (!search.found)
            return release_piece(&splitter);
        TRY(take_stretch(&splitter, search.end, true));
    }
}

static enum status check_growth(const struct run *run, const struct bytes *text)
{
    if (text->size > run->max_text_bytes)
        return error_set(run->err, STATUS_EXHAUSTED,
                         "the tokenizer's rules grow the text past %zu bytes", run->max_text_bytes);
    return STATUS_OK;
}

static enum status replace(const struct run *run, const struct step *step, struct span text,
                           struct bytes *out)
{
    struct pattern_search search = {.text = text, .scratch = &run->scratch->patterns};
    for (size_t done = 0;; done = search.end) {
        TRY(pattern_next(step->pattern, &search, run->err));
        if (!search.found)
            return span_append(out, span_slice(text, done, text.size), run->err);
        TRY(span_append(out, span_slice(text, done, search.start), run->err));
        TRY(span_append(out, span_of_bytes(&step->content), run->err));
        TRY(check_growth(run, out));
    }
}

static enum status prepend(const struct step *step, struct piece piece, struct bytes *out,
                           struct error *err)
{
    struct span prefix = span_of_bytes(&step->content);
    bool applies = step->kind != STEP_ENSURE_FIRST_PREFIX || piece.starts_text;
    if (step->kind == STEP_PREPEND || (applies && !span_starts_with(piece.text, prefix)))
        TRY(span_append(out, prefix, err));
    return span_append(out, piece.text, err);
}

static enum status run_from(const struct run *run, size_t step_index, struct piece piece)
{
    struct span text = piece.text;
    if (text.size == 0)
        return STATUS_OK;
    if (step_index == run->pipeline->step_count)
        return run->sink(run->context, piece, run->err);

    const struct step *step = &run->pipeline->steps[step_index];
    struct bytes *out = &run->scratch->outputs[step_index];
    out->size = 0;
    switch (step->kind) {
    case STEP_SPLIT:
        return split(run, step_index, piece);
    case STEP_STRIP_LEFT:
        return run_from(run, step_index + 1,
                        piece_slice(piece, unicode_leading_space(text), text.size));
    case STEP_STRIP_RIGHT:
        return run_from(run, step_index + 1,
                        piece_slice(piece, 0, text.size - unicode_trailing_space(text)));
    case STEP_NORMAL_FORM:
        TRY(unicode_normalize(text, step->form, out, run->err));
        break;
    case STEP_LOWERCASE:
        TRY(unicode_lowercase(text, out, run->err));
        break;
    case STEP_PREPEND:
    case STEP_ENSURE_PREFIX:
    case STEP_ENSURE_FIRST_PREFIX:
        TRY(prepend(step, piece, out, run->err));
        break;
    case STEP_REPLACE:
        TRY(replace(run, step, text, out));
        break;
    case STEP_SPELL_BYTES:
        TRY(byte_level_spell(text, out, run->err));
        break;
    }
    TRY(check_growth(run, out));
    return run_from(run, step_index + 1, (struct piece){span_of_bytes(out), piece.starts_text});
}

enum status pipeline_run(const struct pipeline *pipeline, struct piece piece,
                         struct pipeline_scratch *scratch, piece_sink *sink, void *context,
                         struct error *err)
{
    const size_t max_text_bytes =
        MIN_OF(PIPELINE_GROWTH_BYTES + PIPELINE_MAX_GROWTH * piece.text.size,
               (size_t)PIPELINE_MAX_TEXT_BYTES);
    return run_from(&(struct run){pipeline, scratch, sink, context, err, max_text_bytes}, 0, piece);
}

static enum status append_piece(void *out, struct piece piece, struct error *err)
{
    return span_append(out, piece.text, err);
}

enum status pipeline_rewrite(const struct pipeline *pipeline, struct span text,
                             struct pipeline_scratch *scratch, struct bytes *out, struct error *err)
{
    return pipeline_run(pipeline, (struct piece){text, true}, scratch, append_piece, out, err);
}

void pipeline_scratch_free(struct pipeline_scratch *scratch)
{
    for (size_t i = 0; i < PIPELINE_MAX_STEPS; i++)
        bytes_free(&scratch->outputs[i]);
    pattern_scratch_free(&scratch->patterns);
}
