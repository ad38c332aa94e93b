/* rows_check.c: embed() and gather_rows(), which sum nothing and so must be exact. */
#include "base/macros.h"
#include "base/random.h"
#include "kernels/check/trial.h"

struct embed_case {
    enum check_size size;
    uint32_t table_rows, columns, rows;
};

static const struct embed_case embed_cases[] = {
    {CHECK_SMALL, 77, 36, 9},
    {CHECK_SMALL, 33, 1060, 2},
    {CHECK_LARGE, 128256, 4096, 700},
};

struct gather_case {
    enum check_size size;
    uint32_t rows, columns;
    uint32_t kept; /* One row in so many is kept; 0 copies, without a list. */
    bool in_place;
};

static const struct gather_case gather_cases[] = {
    {CHECK_SMALL, 5, 32, 0, false},      {CHECK_SMALL, 40, 96, 1, true},
    {CHECK_SMALL, 70, 64, 3, true},      {CHECK_SMALL, 9, 1120, 2, false},
    {CHECK_LARGE, 2048, 4096, 1, true},  {CHECK_LARGE, 2048, 4096, 40, true},
    {CHECK_LARGE, 2048, 4096, 0, false},
};

static enum status embed_once(struct trial *trial, const struct trial_matrix *table,
                              const struct trial_rows *out, bool accumulate, float scale)
{
    const uint32_t columns = table->host.columns, stride = out->device.stride;
    uint32_t *ids = trial_host(trial, out->count, sizeof *ids);
    float *expected = trial_host(trial, stride, sizeof *expected);
    TRY(trial->status);
    for (uint32_t row = 0; row < out->count; row++) {
        ids[row] = random_below(&trial->run->random, table->host.rows);
        for (uint32_t i = 0; i < columns && accumulate; i++)
            trial_row(out, row)[i] = random_signed(&trial->run->random);
    }
    ids[accumulate] = accumulate ? 0 : table->host.rows - 1;
    trial_upload(trial, out);
    struct backend *backend = trial->run->backend;
    backend->ops->embed(backend, &(struct embed_op){table->device, ids, out->count, out->device,
                                                    .accumulate = accumulate, .scale = scale});
    const float *got = NULL;
    TRY(trial_download(trial, out, out->count, &got));
    for (uint32_t row = 0; row < out->count; row++) {
        layout_unpack_row(&table->host, ids[row], expected);
        for (uint32_t i = 0; i < columns && scale != 0; i++)
            expected[i] *= scale;
        for (uint32_t i = 0; i < columns && accumulate; i++)
            expected[i] += trial_row(out, row)[i];
        for (uint32_t i = 0; i < stride; i++)
            TRY(trial_expect_near(trial, row, i, got[(size_t)row * stride + i],
                                  (struct expected){expected[i], 0}));
    }
    return trial_expect_untouched(trial, out, got, out->count, (struct range){0, stride});
}

static enum status run_embed(struct trial *trial, const struct embed_case *shape,
                             enum layout layout)
{
    trial_reserve(trial, &(struct backend_limits){.rows = shape->rows, .columns = shape->columns});
    const struct trial_matrix table =
        trial_matrix(trial, layout, shape->table_rows, shape->columns);
    const struct trial_rows out = trial_rows(trial, shape->rows, shape->columns);
    TRY(trial->status);
    TRY(embed_once(trial, &table, &out, false, 0));
    TRY(embed_once(trial, &table, &out, false, 54.5F));
    return embed_once(trial, &table, &out, true, 0);
}

enum status check_embed(struct check_run *run, enum layout layout, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(embed_cases); i++) {
        const struct embed_case *shape = &embed_cases[i];
        if (shape->size != run->size)
            continue;
        struct trial trial = {.run = run, .err = err};
        const enum status status = run_embed(&trial, shape, layout);
        trial_close(&trial);
        if (status != STATUS_OK)
            return error_prefix(err, "embed of %u rows from a %s table of %u x %u", shape->rows,
                                layout_text(layout).text, shape->table_rows, shape->columns);
    }
    return STATUS_OK;
}

static enum status run_gather(struct trial *trial, const struct gather_case *shape)
{
    trial_reserve(trial, &(struct backend_limits){.rows = shape->rows, .columns = shape->columns});
    const struct trial_rows from = trial_rows(trial, shape->rows, shape->columns);
    const struct trial_rows to =
        shape->in_place ? from : trial_rows(trial, shape->rows, shape->columns);
    uint32_t *sources = trial_host(trial, shape->rows, sizeof *sources);
    TRY(trial->status);
    for (size_t i = 0; i < (size_t)shape->rows * shape->columns; i++)
        from.host[i] = random_signed(&trial->run->random);
    /* Leaving out row 0 makes every row move, onto one that another has yet to leave. */
    uint32_t count = 0;
    for (uint32_t row = shape->kept > 0; row < shape->rows; row++)
        if (row + 1 == shape->rows || random_below(&trial->run->random, shape->kept) == 0)
            sources[count++] = row;
    trial_upload(trial, &from);
    trial_upload(trial, &to);
    struct backend *backend = trial->run->backend;
    backend->ops->gather_rows(backend, from.device, shape->kept > 0 ? sources : NULL, count,
                              to.device);
    const float *got = NULL;
    TRY(trial_download(trial, &to, count, &got));
    const struct range columns = {0, shape->columns};
    for (uint32_t row = 0; row < count; row++)
        TRY(trial_expect_bits(trial, row, columns, got + (size_t)row * shape->columns,
                              trial_row(&from, sources[row]), "its source"));
    return trial_expect_untouched(trial, &to, got, count, columns);
}

enum status check_gather(struct check_run *run, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(gather_cases); i++) {
        const struct gather_case *shape = &gather_cases[i];
        if (shape->size != run->size)
            continue;
        struct trial trial = {.run = run, .err = err};
        const enum status status = run_gather(&trial, shape);
        trial_close(&trial);
        if (status != STATUS_OK)
            return error_prefix(err, "gather_rows from %u x %u%s", shape->rows, shape->columns,
                                shape->in_place ? ", in place" : "");
    }
    return STATUS_OK;
}
