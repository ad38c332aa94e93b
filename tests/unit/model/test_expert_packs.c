/* test_expert_packs.c: a mixture's packs: whole, in shares, without experts, and expert by expert.
 */
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/macros.h"
#include "folders.h"
#include "model/load/expert_source.h"
#include "model/thread_group.h"

#define PACKS "cache/packs/*.pack*"

enum {
    MOST_EXPERTS = 32
};

static const char *const names[] = {"mixtral", "qwen3-moe", "granite-moe", "deepseek-v3",
                                    "deepseek-v3-fp8"};
static const struct model_options plain = {.cache_dir = "cache"};
static struct error err;

struct hosted {
    uint32_t count;
    struct expert_id ids[MOST_EXPERTS];
    struct loaded_expert *experts[MOST_EXPERTS];
};

/* Each model unquantised, then at four bits. */
static struct model_options options_of_case(int index)
{
    return (struct model_options){.quantise = index >= (int)COUNT_OF(names),
                                  .quant.recipe = RECIPE_Q4_0,
                                  .cache_dir = "cache"};
}

static struct expert_source *open_source(const char *name, struct model_options options)
{
    struct expert_source *source = NULL;
    assert_ok(expert_source_open(tiny_model(name).text, &options, &source, &err), err);
    return source;
}

/* The source is closed again, so every test shows that experts outlast it. */
static struct hosted host_all(const char *name, struct model_options options)
{
    struct expert_source *source = open_source(name, options);
    const struct model_description *model = &expert_source_config(source)->description;
    struct hosted hosted = {0};
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        for (uint32_t i = 0; model->moe.layers[layer] && i < model->moe.gating.expert_count; i++)
            hosted.ids[hosted.count++] = (struct expert_id){layer, i};
    assert_ok(expert_source_load(source, hosted.ids, hosted.count, hosted.experts, &err), err);
    expert_source_close(source);
    return hosted;
}

static void release_all(struct hosted hosted)
{
    for (uint32_t i = 0; i < hosted.count; i++)
        loaded_expert_release(hosted.experts[i]);
}

static void assert_rows_of(const struct packed_matrix *part, const struct packed_matrix *whole,
                           struct range rows)
{
    ck_assert((part->data == NULL) == range_is_empty(rows));
    if (part->data == NULL)
        return;
    ck_assert_int_eq(part->layout, whole->layout);
    ck_assert_uint_eq(part->columns, whole->columns);
    ck_assert_uint_eq(part->first_row, rows.begin);
    ck_assert_uint_eq(part->rows, MIN_OF(rows.end, whole->rows) - rows.begin);
    ck_assert_mem_eq(part->data,
                     (const char *)whole->data +
                         layout_matrix_bytes(whole->layout, rows.begin, whole->columns),
                     layout_matrix_bytes(whole->layout, part->rows, whole->columns));
}

START_TEST(hosted_experts_are_those_that_a_replica_leaves_out)
{
    const char *name = names[_i % COUNT_OF(names)];
    struct model_options options = options_of_case(_i);
    struct model *whole = open_model(tiny_model(name).text, options);
    options.without_experts = true;
    struct model *replica = open_model(tiny_model(name).text, options);
    struct expert_source *source = open_source(name, options);
    ck_assert_mem_eq(expert_source_fingerprint(source), whole->fingerprint,
                     MODEL_FINGERPRINT_BYTES);
    ck_assert_mem_eq(replica->fingerprint, whole->fingerprint, MODEL_FINGERPRINT_BYTES);
    expert_source_close(source);

    const struct hosted hosted = host_all(name, options);
    uint64_t bytes = replica->packed_bytes;
    for (uint32_t i = 0; i < hosted.count; i++) {
        const struct expert_id id = hosted.ids[i];
        const struct packed_matrix *expected =
            whole->weights.layers[id.layer].moe.experts[id.expert].matrices;
        for (int which = 0; which < EXPERT_MATRIX_COUNT; which++)
            assert_rows_of(&loaded_expert_weights(hosted.experts[i])->matrices[which],
                           &expected[which], (struct range){0, expected[which].rows});
        assert_ok(loaded_expert_verify(hosted.experts[i], &err), err);
        ck_assert_ptr_null(replica->weights.layers[id.layer].moe.experts);
        bytes += loaded_expert_bytes(hosted.experts[i]);
    }
    ck_assert_uint_eq(bytes, whole->packed_bytes);
    ck_assert_uint_eq(replica->whole_packed_bytes, whole->packed_bytes);
    release_all(hosted);
    model_close(replica);
    model_close(whole);
}
END_TEST

static void assert_layer_is_share_of(const struct model_weights *part,
                                     const struct model_weights *whole,
                                     const struct model_share *share, uint32_t index)
{
    const struct model_description *model = &whole->description;
    const struct layer_weights *own = &part->layers[index], *all = &whole->layers[index];
    for (enum layer_linear i = 0; i < LAYER_LINEAR_COUNT; i++)
        assert_rows_of(&own->linears[i].matrix, &all->linears[i].matrix,
                       model_share_layer_rows(model, share, index, i));
    for (enum latent_matrix i = 0; i < LATENT_MATRIX_COUNT; i++)
        assert_rows_of(&own->latent.matrices[i], &all->latent.matrices[i],
                       model_share_latent_rows(model, share, i));
    assert_rows_of(&own->moe.router, &all->moe.router, (struct range){0, all->moe.router.rows});
    for (uint32_t expert = 0; expert < all->moe.router.rows; expert++)
        for (enum expert_matrix i = 0; i < EXPERT_MATRIX_COUNT; i++)
            assert_rows_of(&own->moe.experts[expert].matrices[i],
                           &all->moe.experts[expert].matrices[i],
                           model_share_expert_rows(model, share, i));
}

START_TEST(shares_pack_just_their_rows_and_give_the_logits_of_the_whole)
{
    static const struct self_check_script script = {
        {21, 5, 9}, .chunk_tokens = 20, .decoded_tokens = 1, .together = true};
    const struct path folder = tiny_model(names[_i % COUNT_OF(names)]);
    struct model_options options = options_of_case(_i);
    struct model *whole = open_model(folder.text, options);
    struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){1, 1}, 0);
    const uint64_t digest = thread_group_run(&plan, &script).digest;
    struct model *parts[4];
    plan =
        thread_group_plan(&whole->weights, (struct group_layout){2, 2}, options.quantise ? _i : 0);
    for (uint32_t rank = 0; rank < COUNT_OF(parts); rank++) {
        const struct model_share *share = options.share = &plan.shares[rank];
        parts[rank] = open_model(folder.text, options);
        const struct model_weights *part = plan.weights[rank] = &parts[rank]->weights;
        for (uint32_t layer = 0; layer < whole->config.description.layer_count; layer++) {
            if (layer >= share->layers.begin && layer < share->layers.end)
                assert_layer_is_share_of(part, &whole->weights, share, layer);
            else
                ck_assert_ptr_null(part->layers[layer].moe.experts);
        }
    }
    ck_assert_uint_eq(thread_group_run(&plan, &script).digest, digest);
    for (uint32_t rank = 0; rank < COUNT_OF(parts); rank++)
        model_close(parts[rank]);
    model_close(whole);
}
END_TEST

START_TEST(weights_that_lack_an_experts_rows_cannot_be_narrowed)
{
    static struct model_weights narrowed;
    struct model *whole = open_model(tiny_model("mixtral").text, plain);
    struct model_share share = model_share_whole(&whole->config.description);
    share.mlp.end = TILE_ROWS;
    struct model *part =
        open_model(tiny_model("mixtral").text, (struct model_options){.share = &share});
    assert_ok(model_weights_narrow(&part->weights, &share, &narrowed, &err), err);
    share.mlp.end += TILE_ROWS;
    assert_fails(model_weights_narrow(&part->weights, &share, &narrowed, &err), STATUS_INVALID, err,
                 "another part");
    model_close(part);
    model_close(whole);
}
END_TEST

static const struct {
    const char *name;
    bool quantise;
    enum recipe recipe;
    enum layout matrices, router, kv_up;
} layouts[] = {
    {"deepseek-v3", true, RECIPE_Q4_0, LAYOUT_Q4, LAYOUT_BF16, LAYOUT_BF16},
    {"deepseek-v3", true, RECIPE_F32, LAYOUT_F32, LAYOUT_F32, LAYOUT_F32},
    {"deepseek-v3-fp8", false, 0, LAYOUT_FP8, LAYOUT_BF16, LAYOUT_F32},
    {"deepseek-v3-fp8", true, RECIPE_Q8_0, LAYOUT_Q8, LAYOUT_BF16, LAYOUT_BF16},
};

START_TEST(routers_and_kv_b_stay_floats)
{
    struct model *model = open_model(tiny_model(layouts[_i].name).text,
                                     (struct model_options){.quantise = layouts[_i].quantise,
                                                            .quant.recipe = layouts[_i].recipe});
    const struct layer_weights *layer = &model->weights.layers[1];
    ck_assert_int_eq(layout_kind(layer->moe.experts[3].matrices[EXPERT_DOWN].layout),
                     layouts[_i].matrices);
    ck_assert_int_eq(layout_kind(layer->latent.matrices[LATENT_QUERY_ROPE].layout),
                     layouts[_i].matrices);
    ck_assert_int_eq(layer->moe.router.layout, layouts[_i].router);
    ck_assert_int_eq(layer->latent.matrices[LATENT_KEY_UP].layout, layouts[_i].kv_up);
    ck_assert_int_eq(layer->latent.matrices[LATENT_VALUE_UP].layout, layouts[_i].kv_up);
    model_close(model);
}
END_TEST

static size_t count_mapped_experts(void)
{
    char line[2 * PATH_MAX];
    size_t count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    ck_assert_ptr_nonnull(maps);
    while (fgets(line, sizeof line, maps) != NULL)
        count += strstr(line, "-expert-") != NULL;
    fclose(maps);
    return count;
}

START_TEST(an_expert_costs_one_mapping_until_it_is_released)
{
    const size_t descriptors = find_files("/proc/self/fd/*", NULL);
    const size_t threads = find_files("/proc/self/task/*", NULL);
    struct hosted hosted = host_all("deepseek-v3", plain);
    ck_assert_uint_eq(find_files("/proc/self/fd/*", NULL), descriptors);
    ck_assert_uint_le(find_files("/proc/self/task/*", NULL), threads);
    ck_assert_uint_eq(count_mapped_experts(), hosted.count);
    loaded_expert_release(hosted.experts[--hosted.count]);
    ck_assert_uint_eq(count_mapped_experts(), hosted.count);
    release_all(hosted);
    ck_assert_uint_eq(count_mapped_experts(), 0);
}
END_TEST

START_TEST(any_choice_of_cached_experts_opens_without_the_lock)
{
    release_all(host_all("mixtral", plain));
    int lock = -1;
    assert_ok(file_lock("cache/packs/lock", 0, &lock, &err), err);
    struct hosted hosted = {.count = 2, .ids = {{1, 7}, {0, 2}}};
    struct expert_source *source = open_source("mixtral", plain);
    assert_ok(expert_source_load(source, hosted.ids, hosted.count, hosted.experts, &err), err);
    ck_assert_uint_eq(find_files(PACKS, NULL), 16);
    release_all(hosted);
    expert_source_close(source);
    file_unlock(lock);
}
END_TEST

START_TEST(verifying_finds_the_one_damaged_expert)
{
    struct path pack;
    release_all(host_all("mixtral", plain));
    ck_assert_uint_eq(find_files("cache/packs/*-expert-1.7-*", &pack), 1);
    const int fd = open(pack.text, O_WRONLY);
    ck_assert_int_eq(pwrite(fd, "damage", 6, 100), 6);
    close(fd);

    struct hosted hosted = host_all("mixtral", plain);
    ck_assert_int_eq(loaded_expert_verify(hosted.experts[15], &err), STATUS_CORRUPT);
    for (uint32_t i = 0; i < 15; i++)
        assert_ok(loaded_expert_verify(hosted.experts[i], &err), err);
    ck_assert_uint_eq(find_files(PACKS, NULL), 15);
    release_all(hosted);

    hosted = host_all("mixtral", plain);
    assert_ok(loaded_expert_verify(hosted.experts[15], &err), err);
    release_all(hosted);
}
END_TEST

/* Not on overlayfs, where a mapping refers to the file below. */
static bool mapping_holds_a_lock(void)
{
    int fd = -1;
    write_text("probe", "x");
    assert_ok(file_lock("probe", 0, &fd, &err), err);
    void *mapping = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    fd = -1;
    const bool held = file_lock("probe", 0, &fd, &err) == STATUS_DEADLINE;
    file_unlock(fd);
    munmap(mapping, 1);
    return held;
}

START_TEST(sweep_takes_released_experts_and_harms_no_held_one)
{
    struct hosted hosted = host_all("mixtral", plain);
    while (hosted.count > 3)
        loaded_expert_release(hosted.experts[--hosted.count]);
    model_close(
        open_model(tiny_model("llama").text, (struct model_options){.cache_limit_bytes = 1}));
    ck_assert_uint_eq(find_files("cache/packs/*-expert-*", NULL), mapping_holds_a_lock() ? 3 : 0);
    for (uint32_t i = 0; i < hosted.count; i++)
        assert_ok(loaded_expert_verify(hosted.experts[i], &err), err);
    release_all(hosted);
}
END_TEST

START_TEST(failed_load_holds_nothing)
{
    static const struct expert_id absent[] = {{1, 0}, {3, 0}, {2, 8}, {UINT32_MAX, 0}};
    atomic_bool cancel = false;
    struct loaded_expert *experts[2];
    struct expert_id ids[2] = {{0, 0}};
    struct expert_source *source =
        open_source("qwen3-moe", (struct model_options){.cache_dir = "cache", .cancel = &cancel});
    assert_ok(expert_source_load(source, ids, 1, experts, &err), err);
    loaded_expert_release(experts[0]);
    for (size_t i = 0; i < COUNT_OF(absent); i++) {
        ids[1] = absent[i];
        assert_fails(expert_source_load(source, ids, 2, experts, &err), STATUS_INVALID, err,
                     "has no expert");
    }
    ids[1] = (struct expert_id){2, 7};
    cancel = true;
    ck_assert_int_eq(expert_source_load(source, ids, 2, experts, &err), STATUS_CANCELLED);
    ck_assert_uint_eq(count_mapped_experts(), 0);
    ck_assert_uint_eq(find_files(PACKS, NULL), 1);
    expert_source_close(source);
}
END_TEST

START_TEST(dense_model_has_no_source)
{
    struct expert_source *source = NULL;
    assert_fails(expert_source_open(tiny_model("llama").text, &plain, &source, &err),
                 STATUS_INVALID, err, "dense model");
}
END_TEST

SUITE(expert_packs)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, hosted_experts_are_those_that_a_replica_leaves_out, 0,
                        2 * COUNT_OF(names));
    tcase_add_loop_test(tests, shares_pack_just_their_rows_and_give_the_logits_of_the_whole, 0,
                        2 * COUNT_OF(names));
    tcase_add_test(tests, weights_that_lack_an_experts_rows_cannot_be_narrowed);
    tcase_add_loop_test(tests, routers_and_kv_b_stay_floats, 0, COUNT_OF(layouts));
    tcase_add_test(tests, an_expert_costs_one_mapping_until_it_is_released);
    tcase_add_test(tests, any_choice_of_cached_experts_opens_without_the_lock);
    tcase_add_test(tests, verifying_finds_the_one_damaged_expert);
    tcase_add_test(tests, sweep_takes_released_experts_and_harms_no_held_one);
    tcase_add_test(tests, failed_load_holds_nothing);
    tcase_add_test(tests, dense_model_has_no_source);
}
