/* test_band_reader.c: slices of a stored matrix, through bands far narrower than it. */
#include <fcntl.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/thread_pool.h"
#include "folders.h"
#include "model/load/quantised/band_reader.h"

enum {
    ROWS = 7,
    COLUMNS = 101,
    SLICE = 9,
    TENSOR_COUNT = 2,
    TASK_COUNT = TENSOR_COUNT * (COLUMNS - SLICE + 1),
};

static uint32_t values[TENSOR_COUNT][ROWS][COLUMNS];
static uint32_t slices[TASK_COUNT][ROWS][SLICE];
static struct stored_tensor tensors[TENSOR_COUNT];
static struct checkpoint_file file = {.path = "values"};
static struct error err;

static void write_tensors(void)
{
    for (uint32_t i = 0; i < sizeof values / sizeof(uint32_t); i++)
        values[i / COLUMNS / ROWS][i / COLUMNS % ROWS][i % COLUMNS] = (i + 1) * 2654435761U;
    assert_ok(file_write_atomic(file.path, values, sizeof values, &err), err);
    file.fd = open(file.path, O_RDWR);
    for (size_t i = 0; i < TENSOR_COUNT; i++)
        tensors[i] = (struct stored_tensor){.rank = 2,
                                            .shape = {ROWS, COLUMNS},
                                            .file = &file,
                                            .offset_bytes = i * sizeof values[0],
                                            .size_bytes = sizeof values[0]};
}

static void copy_slice(void *reader, uint32_t task, uint32_t thread)
{
    struct error own;
    (void)thread;
    band_reader_copy(reader, &tensors[task % TENSOR_COUNT], task / TENSOR_COUNT, SLICE,
                     slices[task], &own);
}

/* Less than a column; a width that splits values; several slices; the whole. */
static const size_t band_sizes[] = {1, (size_t)ROWS * 30, (size_t)ROWS * 128, MIB};

START_TEST(threads_get_every_slice_whatever_the_band)
{
    write_tensors();
    struct band_reader *reader = band_reader_create(band_sizes[_i]);
    struct thread_pool *pool = NULL;
    memset(slices, 0, sizeof slices);
    assert_ok(thread_pool_create(3, &pool, &err), err);
    thread_pool_run(pool, TASK_COUNT, copy_slice, reader);
    for (size_t task = 0; task < TASK_COUNT; task++)
        for (size_t row = 0; row < ROWS; row++)
            ck_assert_mem_eq(slices[task][row],
                             &values[task % TENSOR_COUNT][row][task / TENSOR_COUNT],
                             sizeof slices[task][row]);
    thread_pool_destroy(pool);
    band_reader_destroy(reader);
    close(file.fd);
}
END_TEST

START_TEST(a_held_band_needs_no_file_and_a_failed_one_is_not_kept)
{
    write_tensors();
    struct band_reader *reader = band_reader_create(MIB);
    assert_ok(band_reader_copy(reader, &tensors[0], 0, SLICE, slices[0], &err), err);
    ck_assert_int_eq(ftruncate(file.fd, 0), 0);
    for (int attempt = 0; attempt < 2; attempt++) {
        ck_assert_int_eq(band_reader_copy(reader, &tensors[1], 0, SLICE, slices[0], &err),
                         STATUS_CORRUPT);
        assert_ok(band_reader_copy(reader, &tensors[0], 50, SLICE, slices[0], &err), err);
        ck_assert_uint_eq(slices[0][2][3], values[0][2][53]);
    }
    band_reader_destroy(reader);
    close(file.fd);
}
END_TEST

SUITE(band_reader)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, threads_get_every_slice_whatever_the_band, 0, COUNT_OF(band_sizes));
    tcase_add_test(tests, a_held_band_needs_no_file_and_a_failed_one_is_not_kept);
}
