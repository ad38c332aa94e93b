/* test_pack_cache.c: what a pack holds, and when it is built, kept and removed. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/macros.h"
#include "base/random.h"
#include "base/sha256.h"
#include "folders.h"
#include "model/load/checkpoint.h"
#include "model/load/pack_format.h"

#define PACKS "cache/packs/*.pack"
#define SOME_DIGEST "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"

static const struct model_options plain = {.cache_dir = "cache"};

static struct path pack_of(const struct model *model)
{
    char hex[SHA256_HEX_BYTES];
    struct path path;
    struct error err;
    hex_encode(model->fingerprint, sizeof model->fingerprint, hex);
    assert_ok(path_format(&path, &err, "cache/packs/%s-*.pack", hex), err);
    ck_assert_uint_eq(find_files(path.text, &path), 1);
    return path;
}

static struct path build_pack(const char *name, struct model_options options)
{
    struct model *model = open_model(tiny_model(name).text, options);
    struct path path = pack_of(model);
    model_close(model);
    return path;
}

static struct stat stat_of(const char *path)
{
    struct stat info;
    ck_assert_int_eq(stat(path, &info), 0);
    return info;
}

static void flip_bit(const char *path, off_t offset)
{
    uint8_t byte = 0;
    int fd = open(path, O_RDWR);
    ck_assert_int_eq(pread(fd, &byte, 1, offset), 1);
    byte ^= 1;
    ck_assert_int_eq(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

static void set_last_use(const char *path, time_t seconds)
{
    const struct timespec times[] = {{.tv_sec = seconds}, {.tv_sec = seconds}};
    ck_assert_int_eq(utimensat(AT_FDCWD, path, times, 0), 0);
}

static void assert_sound(const char *name)
{
    struct error err;
    struct model *model = open_model(tiny_model(name).text, plain);
    assert_ok(model_verify(model, &err), err);
    model_close(model);
}

static const uint32_t thread_counts[] = {1, 3, 40};

START_TEST(matrix_larger_than_the_window_keeps_every_value)
{
    uint64_t seed = 7;
    write_large_model("model", seed);
    struct model *model =
        open_model("model", (struct model_options){.thread_count = thread_counts[_i]});
    const struct packed_matrix *table = &model->weights.token_embedding;
    size_t wrong = 0;
    for (uint32_t row = 0; row < table->rows; row++) {
        float values[66];
        layout_unpack_row(table, row, values);
        for (size_t i = 0; i < COUNT_OF(values); i++)
            wrong += values[i] != random_signed(&seed);
    }
    ck_assert_uint_eq(table->rows, 50001);
    ck_assert_uint_eq(wrong, 0);
    ck_assert_uint_eq((uintptr_t)model->weights.layers[0].norms[NORM_ATTENTION].weight % (2 * MIB),
                      0);
    struct error err;
    assert_ok(model_verify(model, &err), err);
    model_close(model);
}
END_TEST

START_TEST(matrices_keep_their_type_lie_in_order_and_tie)
{
    struct model *model = open_model(tiny_model("llama3").text, plain);
    const struct model_weights *weights = &model->weights;
    const struct linear_weights *linears = weights->layers[1].linears;
    for (int i = 0; i + 1 < LAYER_LINEAR_COUNT; i++) {
        const struct packed_matrix *matrix = &linears[i].matrix;
        ck_assert_int_eq(matrix->layout, LAYOUT_BF16);
        ck_assert_ptr_eq((const char *)matrix->data +
                             layout_matrix_bytes(matrix->layout, matrix->rows, matrix->columns),
                         linears[i + 1].matrix.data);
    }
    ck_assert_ptr_eq(weights->output.data, weights->token_embedding.data);
    /* One table of 288 padded rows, two layers of seven matrices, and five norms. */
    ck_assert_uint_eq(model->packed_bytes,
                      2 * 64 * (288 + 2 * (64 + 32 + 32 + 64 + 3 * 96)) + 5 * 64 * 4);
    model_close(model);
}
END_TEST

static void assert_quantised_from(const struct packed_matrix *quantised,
                                  const struct packed_matrix *exact)
{
    ck_assert_int_eq(quantised->layout, LAYOUT_Q4);
    size_t tile_bytes = layout_tile_bytes(LAYOUT_Q4, exact->columns);
    float *values = calloc((size_t)TILE_ROWS * exact->columns, sizeof *values);
    void *tile = aligned_alloc(MATRIX_ALIGNMENT, tile_bytes);
    for (uint32_t first = 0; first < exact->rows; first += TILE_ROWS) {
        uint32_t rows = MIN_OF(TILE_ROWS, exact->rows - first);
        for (uint32_t row = 0; row < rows; row++)
            layout_unpack_row(exact, first + row, values + (size_t)row * exact->columns);
        ck_assert(layout_pack_tile(LAYOUT_Q4, values, rows, exact->columns, tile));
        ck_assert_mem_eq(tile, (const char *)quantised->data + first / TILE_ROWS * tile_bytes,
                         tile_bytes);
    }
    free(values);
    free(tile);
}

START_TEST(quant_converts_the_embedding_and_the_head)
{
    struct path folder = tiny_model("llama");
    struct model *exact = open_model(folder.text, plain);
    struct model *small = open_model(
        folder.text, (struct model_options){.quantise = true, .quant.recipe = RECIPE_Q4_0});
    assert_quantised_from(&small->weights.output, &exact->weights.output);
    assert_quantised_from(&small->weights.token_embedding, &exact->weights.token_embedding);
    model_close(exact);
    model_close(small);
}
END_TEST

START_TEST(quant_converts_all_of_gpt2_but_its_head)
{
    struct path folder = tiny_model("gpt2");
    struct model *exact = open_model(folder.text, plain);
    struct model *small = open_model(
        folder.text, (struct model_options){.quantise = true, .quant.recipe = RECIPE_Q4_0});
    ck_assert_int_eq(small->weights.output.layout, LAYOUT_F16);
    assert_quantised_from(&small->weights.position_embedding, &exact->weights.position_embedding);
    for (int i = 0; i < LAYER_LINEAR_COUNT; i++)
        if (i != LINEAR_GATE)
            assert_quantised_from(&small->weights.layers[1].linears[i].matrix,
                                  &exact->weights.layers[1].linears[i].matrix);
    model_close(exact);
    model_close(small);
}
END_TEST

START_TEST(warm_open_needs_no_lock_and_builds_nothing)
{
    struct path pack = build_pack("llama", plain);
    ino_t first = stat_of(pack.text).st_ino;
    struct error err;
    int lock = -1;
    assert_ok(file_lock("cache/packs/lock", 0, &lock, &err), err);
    assert_sound("llama");
    file_unlock(lock);
    ck_assert_uint_eq(stat_of(pack.text).st_ino, first);
}
END_TEST

START_TEST(default_cache_is_under_xdg_cache_home)
{
    struct model *model = NULL;
    struct error err;
    setenv("XDG_CACHE_HOME", "xdg", 1);
    assert_ok(model_open(tiny_model("llama").text, &(struct model_options){0}, &model, &err), err);
    ck_assert_uint_eq(find_files("xdg/shoal/packs/*.pack", NULL), 1);
    model_close(model);
}
END_TEST

START_TEST(truncated_or_stale_pack_is_rebuilt)
{
    struct path pack = build_pack("llama", plain);
    off_t size = stat_of(pack.text).st_size;
    ck_assert_int_eq(truncate(pack.text, size / 2), 0);
    assert_sound("llama");
    ck_assert_int_eq(stat_of(pack.text).st_size, size);

    flip_bit(pack.text, 0); /* Only a rebuild undoes this. */
    flip_bit(pack.text, size - (off_t)sizeof(struct pack_footer) +
                            (off_t)offsetof(struct pack_footer, layout_version));
    assert_sound("llama");
}
END_TEST

START_TEST(background_check_reports_and_removes_a_damaged_pack)
{
    write_large_model("model", 1);
    struct model *model = open_model("model", plain);
    struct path pack = pack_of(model);
    off_t last_byte = (off_t)model->packed_bytes - 1;
    model_close(model);
    flip_bit(pack.text, last_byte);

    struct error err;
    model = open_model("model", plain);
    while (model_check(model, &err) == STATUS_OK)
        usleep(10 * 1000);
    ck_assert_int_eq(err.status, STATUS_CORRUPT);
    assert_mentions(err, pack.text);
    ck_assert_uint_eq(find_files(PACKS, NULL), 0);
    model_close(model);

    model = open_model("model", plain);
    assert_ok(model_verify(model, &err), err);
    model_close(model);
}
END_TEST

START_TEST(damaged_pack_does_not_take_its_replacement_with_it)
{
    struct model *model = open_model(tiny_model("llama").text, plain);
    struct path pack = pack_of(model);
    flip_bit(pack.text, 100);
    unlink(pack.text);
    build_pack("llama", plain);
    struct error err;
    ck_assert_int_eq(model_verify(model, &err), STATUS_CORRUPT);
    ck_assert_uint_eq(find_files(PACKS, NULL), 1);
    model_close(model);
}
END_TEST

START_TEST(limit_removes_least_recently_used_idle_packs)
{
    struct model *busy = open_model(tiny_model("llama").text, plain);
    struct path oldest = pack_of(busy);
    struct path reused = build_pack("gpt2", plain);
    struct path unused = build_pack("qwen3", plain);
    struct path recent = build_pack("mistral", plain);
    set_last_use(oldest.text, 100);
    set_last_use(reused.text, 200);
    set_last_use(unused.text, 300);
    set_last_use(recent.text, 400);
    build_pack("gpt2", plain);

    uint64_t full = stat_of(oldest.text).st_size + stat_of(reused.text).st_size +
                    stat_of(unused.text).st_size + stat_of(recent.text).st_size;
    build_pack("qwen2", (struct model_options){.cache_limit_bytes = full});
    ck_assert(!file_is_regular(unused.text));
    ck_assert_uint_eq(find_files(PACKS, NULL), 4);

    build_pack("llama3", (struct model_options){.cache_limit_bytes = 1});
    ck_assert(file_is_regular(oldest.text));
    ck_assert_uint_eq(find_files(PACKS, NULL), 2);
    model_close(busy);
}
END_TEST

START_TEST(builder_removes_leftovers_and_nothing_else)
{
    struct file_draft draft;
    struct error err;
    assert_ok(file_draft_open(&draft, "cache/packs/" SOME_DIGEST "-v1.1.pack", &err), err);
    close(draft.fd); /* As a killed builder leaves it. */
    const char *digest = "cache/digests/" SOME_DIGEST;
    write_text(digest, "long unused");
    set_last_use(digest, 100);
    write_text("cache/packs/notes.pack", "someone else's");
    build_pack("llama", (struct model_options){.cache_limit_bytes = 1});
    ck_assert(!file_is_regular(draft.temporary.text));
    ck_assert(!file_is_regular(digest));
    ck_assert(file_is_regular("cache/packs/notes.pack"));
}
END_TEST

START_TEST(no_room_is_explained_and_leaves_nothing)
{
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * KIB, before.rlim_max});
    struct model *model = NULL;
    struct error err;
    enum status status = model_open(tiny_model("llama").text, &plain, &model, &err);
    setrlimit(RLIMIT_FSIZE, &before);
    ck_assert_int_eq(status, STATUS_EXHAUSTED);
    assert_mentions(err, "KiB in a writable cache folder");
    assert_mentions(err, "--cache-dir");
    ck_assert_uint_eq(find_files("cache/packs/*.pack*", NULL), 0);
    assert_sound("llama");
}
END_TEST

START_TEST(cancelled_open_leaves_nothing)
{
    atomic_bool cancel = true;
    const struct model_options options = {.cache_dir = "cache", .cancel = &cancel};
    struct model *model = NULL;
    struct error err;
    ck_assert_int_eq(model_open(tiny_model("llama").text, &options, &model, &err),
                     STATUS_CANCELLED);
    ck_assert_uint_eq(find_files("cache/packs/*.pack*", NULL), 0);
}
END_TEST

START_TEST(file_that_shrinks_once_open_is_an_error)
{
    struct checkpoint *checkpoint = NULL;
    struct error err;
    copy_tiny_model("llama", "model");
    assert_ok(checkpoint_open("model", &checkpoint, &err), err);
    assert_ok(checkpoint_check_unchanged(checkpoint, &err), err);
    const struct stored_tensor *tensor = checkpoint_find(checkpoint, "model.norm.weight");
    ck_assert_int_eq(truncate("model/model.safetensors", (off_t)tensor->offset_bytes + 4), 0);
    float values[2];
    ck_assert_int_eq(tensor->read(tensor, 0, 2, values, &err), STATUS_CORRUPT);
    assert_mentions(err, "truncated");
    ck_assert_int_eq(checkpoint_check_unchanged(checkpoint, &err), STATUS_ABORTED);
    checkpoint_close(checkpoint);
}
END_TEST

SUITE(pack_cache)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, matrix_larger_than_the_window_keeps_every_value, 0,
                        COUNT_OF(thread_counts));
    tcase_add_test(tests, matrices_keep_their_type_lie_in_order_and_tie);
    tcase_add_test(tests, quant_converts_the_embedding_and_the_head);
    tcase_add_test(tests, quant_converts_all_of_gpt2_but_its_head);
    tcase_add_test(tests, warm_open_needs_no_lock_and_builds_nothing);
    tcase_add_test(tests, default_cache_is_under_xdg_cache_home);
    tcase_add_test(tests, truncated_or_stale_pack_is_rebuilt);
    tcase_add_test(tests, background_check_reports_and_removes_a_damaged_pack);
    tcase_add_test(tests, damaged_pack_does_not_take_its_replacement_with_it);
    tcase_add_test(tests, limit_removes_least_recently_used_idle_packs);
    tcase_add_test(tests, builder_removes_leftovers_and_nothing_else);
    tcase_add_test(tests, no_room_is_explained_and_leaves_nothing);
    tcase_add_test(tests, cancelled_open_leaves_nothing);
    tcase_add_test(tests, file_that_shrinks_once_open_is_an_error);
}
