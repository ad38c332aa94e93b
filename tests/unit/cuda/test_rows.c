/* test_rows.c: embedding reads arranged weights exactly, and gathering moves whole rows. */
#include <math.h>

#include "base/macros.h"
#include "cuda/matmul_rig.h"
#include "kernels/cuda/buffer.h"
#include "support/suite.h"

enum {
    ROWS = 45,
    COLUMNS = 270,
    STRIDE = 288,
    GATHER_ROWS = 200,
    GATHER_STRIDE = 64,
};

static struct packed_matrix random_table(enum layout layout, uint32_t rows, uint32_t columns)
{
    return matmul_rig_pack(layout, matmul_rig_random_rows(1, rows * columns).values, rows, columns);
}

START_TEST(embed_gives_every_weight_exactly_and_clears_the_padding)
{
    const bool accumulate = _i % 2;
    const struct packed_matrix table = random_table(layout_sample(_i / 2), ROWS, COLUMNS);
    const struct host_rows wanted = matmul_rig_random_rows(ROWS + 1, STRIDE);
    host_row(wanted, 0)[COLUMNS] = NAN;
    const size_t count = (size_t)(ROWS + 1) * STRIDE;
    struct buffer *out = matmul_rig_upload(wanted.values, count * sizeof(float));
    uint32_t ids[ROWS];
    for (uint32_t row = 0; row < ROWS; row++)
        ids[row] = row * 7 % ROWS;
    struct backend *backend = matmul_rig_backend();
    backend->ops->embed(
        backend, &(struct embed_op){
                     matmul_rig_share(&table), ids, ROWS, {out, STRIDE}, .accumulate = accumulate});
    const float *got = matmul_rig_download(out, count);

    for (uint32_t row = 0; row < ROWS; row++) {
        float weights[STRIDE] = {0};
        float *values = host_row(wanted, row);
        layout_unpack_row(&table, ids[row], weights);
        for (uint32_t i = 0; i < STRIDE; i++)
            values[i] = accumulate && i < COLUMNS ? values[i] + weights[i] : weights[i];
    }
    ck_assert_mem_eq(got, wanted.values, count * sizeof(float));
}
END_TEST

/* One real tile stands for the last of a table of more than 4 GiB. */
START_TEST(embed_reaches_past_four_gibibytes)
{
    const uint32_t id = (1 << 23) + 5;
    const struct packed_matrix tile = random_table(LAYOUT_F32, TILE_ROWS, STRIDE);
    struct matrix table = matmul_rig_share(&tile);
    struct cuda_buffer whole = {
        .address = cuda_buffer_of(table.buffer)->address -
                   id / TILE_ROWS * layout_tile_bytes(LAYOUT_F32, STRIDE),
    };
    table = (struct matrix){(struct buffer *)&whole, LAYOUT_F32, id + 1, STRIDE, 0};
    float wanted[STRIDE] = {0};
    struct buffer *out = matmul_rig_upload(wanted, sizeof wanted);
    struct backend *backend = matmul_rig_backend();
    backend->ops->embed(backend,
                        &(struct embed_op){table, &id, 1, {out, STRIDE}, .accumulate = false});
    const float *got = matmul_rig_download(out, STRIDE);
    layout_unpack_row(&tile, id % TILE_ROWS, wanted);
    ck_assert_mem_eq(got, wanted, sizeof wanted);
}
END_TEST

/* Most rows move up by one or two, onto rows that other threads have yet to read. */
START_TEST(gather_moves_the_chosen_rows_and_no_others)
{
    const bool in_place = _i & 1;
    const bool chosen = _i & 2;
    const size_t count = (size_t)GATHER_ROWS * GATHER_STRIDE;
    const struct host_rows source = matmul_rig_random_rows(GATHER_ROWS, GATHER_STRIDE);
    const struct host_rows wanted =
        in_place ? source : matmul_rig_random_rows(GATHER_ROWS, GATHER_STRIDE);
    struct buffer *from = matmul_rig_upload(source.values, count * sizeof(float));
    struct buffer *to = in_place ? from : matmul_rig_upload(wanted.values, count * sizeof(float));
    uint32_t rows[150];
    for (uint32_t i = 0; i < COUNT_OF(rows); i++)
        rows[i] = chosen ? i + (i + 45) / 50 : i;
    struct backend *backend = matmul_rig_backend();
    backend->ops->gather_rows(backend, (struct activations){from, GATHER_STRIDE},
                              chosen ? rows : NULL, COUNT_OF(rows),
                              (struct activations){to, GATHER_STRIDE});
    const float *got = matmul_rig_download(to, count);
    for (uint32_t i = 0; i < COUNT_OF(rows); i++)
        memmove(host_row(wanted, i), host_row(source, rows[i]), GATHER_STRIDE * sizeof(float));
    ck_assert_mem_eq(got, wanted.values, count * sizeof(float));
}
END_TEST

SUITE(rows)
{
    tcase_add_checked_fixture(tests, matmul_rig_start, matmul_rig_stop);
    tcase_add_loop_test(tests, embed_gives_every_weight_exactly_and_clears_the_padding, 0,
                        2 * matmul_rig_sample_count());
    tcase_add_test(tests, embed_reaches_past_four_gibibytes);
    tcase_add_loop_test(tests, gather_moves_the_chosen_rows_and_no_others, 0, 4);
}
