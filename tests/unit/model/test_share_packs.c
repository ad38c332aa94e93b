/* test_share_packs.c: a rank's pack holds its share of a checkpoint, and nothing else. */
#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/macros.h"
#include "folders.h"
#include "model/load/checkpoint.h"
#include "model/load/config_shape.h"
#include "model/thread_group.h"

#define PACKS "cache/packs/*.pack"

static const char *const names[] = {"llama", "llama3", "mistral", "qwen2", "qwen3", "gpt2"};
static const struct self_check_script script = {
    {21, 5, 9}, .chunk_tokens = 20, .decoded_tokens = 1, .together = true};
static struct error err;

static uint64_t digest_of(const struct thread_group_plan *plan)
{
    return thread_group_run(plan, &script).digest;
}

START_TEST(ranks_that_open_only_their_shares_give_the_logits_of_the_whole)
{
    static const struct group_layout layouts[] = {{3, 1}, {2, 2}};
    static const enum recipe types[] = {RECIPE_F16, RECIPE_Q8_0, RECIPE_Q4_0};
    const struct path folder = tiny_model(names[_i]);
    struct model_options options = {.quantise = true, .quant.recipe = types[_i % COUNT_OF(types)]};
    struct model *whole = open_model(folder.text, options);
    ck_assert_uint_eq(whole->whole_packed_bytes, whole->packed_bytes);
    struct model_shape shape;
    assert_ok(model_config_shape(&whole->config, recipe_names[options.quant.recipe], &shape, &err),
              err);
    struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){1, 1}, 0);
    const uint64_t expected = digest_of(&plan);

    for (uint32_t i = 0; i < COUNT_OF(layouts); i++) {
        struct model *parts[THREAD_GROUP_MAX_RANKS];
        plan = thread_group_plan(&whole->weights, layouts[i], i == 0 ? 0 : 1 + _i);
        for (uint32_t rank = 0; rank < layout_rank_count(plan.layout); rank++) {
            options.share = &plan.shares[rank];
            const struct model *part = parts[rank] = open_model(folder.text, options);
            plan.weights[rank] = &part->weights;
            ck_assert_mem_eq(part->fingerprint, whole->fingerprint, sizeof part->fingerprint);
            ck_assert_uint_eq(part->whole_packed_bytes, whole->packed_bytes);
            ck_assert_uint_eq(part->packed_bytes, model_shape_weight_bytes(&shape, options.share));
            assert_ok(model_verify(part, &err), err);
        }
        ck_assert_uint_eq(digest_of(&plan), expected);
        for (uint32_t rank = 0; rank < layout_rank_count(plan.layout); rank++)
            model_close(parts[rank]);
    }
    model_close(whole);
}
END_TEST

static struct thread_group_plan halves_of(const char *folder)
{
    struct model *whole = open_model(folder, (struct model_options){.cache_dir = "other"});
    const struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){2, 1}, 0);
    model_close(whole);
    return plan;
}

static size_t packs_after_opening(const char *folder, const struct model_share *share)
{
    model_close(open_model(folder, (struct model_options){.share = share}));
    return find_files(PACKS, NULL);
}

START_TEST(each_share_has_one_pack_which_the_sweep_knows)
{
    const struct path folder = tiny_model("llama");
    const struct thread_group_plan plan = halves_of(folder.text);
    struct model_config config;
    assert_ok(model_config_read(folder.text, &config, &err), err);
    const struct model_share whole = model_share_whole(&config.description);
    ck_assert_uint_eq(packs_after_opening(folder.text, &plan.shares[0]), 1);
    ck_assert_uint_eq(packs_after_opening(folder.text, &plan.shares[1]), 2);
    ck_assert_uint_eq(packs_after_opening(folder.text, &plan.shares[0]), 2);
    ck_assert_uint_eq(packs_after_opening(folder.text, NULL), 3);
    ck_assert_uint_eq(packs_after_opening(folder.text, &whole), 3);
    model_close(
        open_model(tiny_model("gpt2").text, (struct model_options){.cache_limit_bytes = 1}));
    ck_assert_uint_eq(find_files(PACKS, NULL), 1);
}
END_TEST

START_TEST(packing_a_share_decodes_no_row_of_another)
{
    write_large_model("model", 1);
    const struct thread_group_plan plan = halves_of("model");
    struct checkpoint *checkpoint = NULL;
    assert_ok(checkpoint_open("model", &checkpoint, &err), err);
    const struct stored_tensor *table = checkpoint_find(checkpoint, "embed_tokens.weight");
    ck_assert_ptr_nonnull(table);
    const float damage = NAN;
    const uint64_t index = plan.shares[1].vocab.begin * table->shape[1];
    const int fd = open(table->file->path, O_WRONLY);
    ck_assert_int_eq(
        pwrite(fd, &damage, sizeof damage, (off_t)(table->offset_bytes + index * sizeof damage)),
        sizeof damage);
    close(fd);
    checkpoint_close(checkpoint);

    ck_assert_uint_eq(packs_after_opening("model", &plan.shares[0]), 1);
    const struct model_options options = {.cache_dir = "cache", .share = &plan.shares[1]};
    struct model *model = NULL;
    assert_fails(model_open("model", &options, &model, &err), STATUS_CORRUPT, err, "holds a NaN");
}
END_TEST

START_TEST(a_share_outside_the_model_is_refused)
{
    const struct path folder = tiny_model("llama");
    struct model_share share = halves_of(folder.text).shares[1];
    share.mlp.end += TILE_ROWS;
    const struct model_options options = {.cache_dir = "cache", .share = &share};
    struct model *model = NULL;
    assert_fails(model_open(folder.text, &options, &model, &err), STATUS_INVALID, err,
                 "a rank cannot have MLP rows");
    ck_assert_uint_eq(find_files(PACKS, NULL), 0);
}
END_TEST

SUITE(share_packs)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, ranks_that_open_only_their_shares_give_the_logits_of_the_whole, 0,
                        COUNT_OF(names));
    tcase_add_test(tests, each_share_has_one_pack_which_the_sweep_knows);
    tcase_add_test(tests, packing_a_share_decodes_no_row_of_another);
    tcase_add_test(tests, a_share_outside_the_model_is_refused);
}
