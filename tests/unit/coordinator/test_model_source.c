/* test_model_source.c: resolving a folder into a version, and telling whether it is a new one. */
#include <unistd.h>

#include "base/file.h"
#include "base/macros.h"
#include "coordinator/control/model_source.h"
#include "coordinator/control/model_weighing.h"
#include "support/suite.h"
#include "support/temp_folder.h"

#define MODELS SOURCE_DIR "/tests/data/models/"

static struct model_wish resolve(struct model_spec spec)
{
    struct model_order order;
    struct error err;
    assert_ok(model_order_prepare(&order, &spec, &err), err);
    assert_ok(model_order_resolve(&order, NULL, &err), err);
    return order.wish;
}

/* Into ./model, with the lowest bit of the byte at `flipped` from the end changed, unless 0. */
static void copy_file(const char *name, size_t flipped)
{
    struct path from;
    struct path to;
    struct bytes content;
    struct error err;
    assert_ok(path_join(&from, MODELS "llama3", name, &err), err);
    assert_ok(path_join(&to, "model", name, &err), err);
    assert_ok(file_read(from.text, 16 * MIB, &content, &err), err);
    if (flipped > 0)
        content.data[content.size - flipped] ^= 1;
    assert_ok(file_write_atomic(to.text, content.data, content.size, &err), err);
    bytes_free(&content);
}

static void copy_model(void)
{
    copy_file("config.json", 0);
    copy_file("tokenizer.json", 0);
    copy_file("model.safetensors", 0);
}

START_TEST(the_estimate_from_the_config_is_near_the_packed_size)
{
    static const char *const folders[] = {MODELS "gpt2",    MODELS "llama", MODELS "llama3",
                                          MODELS "mistral", MODELS "qwen2", MODELS "qwen3"};
    static const char *const quants[] = {"f16", "q4_0"};
    for (size_t i = 0; i < COUNT_OF(folders) * COUNT_OF(quants); i++) {
        struct model_spec spec = {.model = folders[i / 2], .quant = quants[i % 2]};
        struct model_version exact = resolve(spec).version;
        struct model_version estimated = exact;
        struct model_config config;
        struct error err;
        assert_ok(model_config_read(spec.model, &config, &err), err);
        assert_ok(model_weigh_config(&config, &estimated, &err), err);
        /* It leaves out biases, which count for something only in models this small. */
        ck_assert_double_eq_tol((double)estimated.weight_bytes / (double)exact.weight_bytes, 1,
                                0.1);
    }
}
END_TEST

START_TEST(a_folder_is_a_new_version_only_if_its_content_or_options_differ)
{
    copy_model();
    struct model_version first = resolve((struct model_spec){.model = "model"}).version;
    ck_assert_int_eq(first.source[0], '/');
    copy_model();
    struct model_wish wish =
        resolve((struct model_spec){"./model/", .kv_type = "F16", .replicas = 2});
    ck_assert(model_wish_is_met(&wish, &first));
    wish = resolve((struct model_spec){"model", .quant = "Q8_0"});
    ck_assert(!model_wish_is_met(&wish, &first));
    wish = resolve((struct model_spec){"model", .kv_type = "Q4_0"});
    ck_assert(!model_wish_is_met(&wish, &first));
    const struct model_share whole = model_shape_whole(&wish.version.shape);
    ck_assert_uint_eq(model_shape_block_bytes(&wish.version.shape, &whole),
                      wish.version.kv_block_bytes);
    ck_assert_uint_lt(wish.version.kv_block_bytes, first.kv_block_bytes / 2);
    copy_file("model.safetensors", 12346);
    wish = resolve((struct model_spec){.model = "model"});
    ck_assert(!model_wish_is_met(&wish, &first));
}
END_TEST

START_TEST(a_coordinator_that_sees_no_weights_makes_no_new_version)
{
    copy_model();
    struct model_version first = resolve((struct model_spec){.model = "model"}).version;
    ck_assert_int_eq(unlink("model/model.safetensors"), 0);
    struct model_wish wish = resolve((struct model_spec){.model = "model"});
    ck_assert(model_wish_is_met(&wish, &first));
}
END_TEST

START_TEST(text_that_changed_since_the_model_was_added_is_refused)
{
    copy_model();
    struct model_version version = resolve((struct model_spec){.model = "model"}).version;
    struct model_text *text = NULL;
    struct error err;
    assert_ok(model_source_load_text(&version, NULL, &text, &err), err);
    model_text_release(text);
    put_file("model/tokenizer_config.json", "{}");
    assert_fails(model_source_load_text(&version, NULL, &text, &err), STATUS_PRECONDITION, err,
                 "is not the one that the model was added with");
}
END_TEST

START_TEST(a_bad_spec_is_refused_before_any_file_is_read)
{
    static const struct {
        struct model_spec spec;
        const char *message;
    } cases[] = {
        {{.model = ""}, "give a model"},
        {{"m", .name = "\xff"}, "must be UTF-8"},
        {{"m", .kv_type = "f32"}, "--kv-type must be f16, bf16, q8_0 or q4_0"},
        {{"m", .max_context = 1}, "at least 2"},
        {{"m", .replicas = CLUSTER_MAX_WORKERS + 1}, "at most 4096"},
        {{"m", .selector = "zone"}, "zone"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct model_order order;
        struct error err;
        assert_fails(model_order_prepare(&order, &cases[i].spec, &err), STATUS_INVALID, err,
                     cases[i].message);
    }
}
END_TEST

static const struct {
    struct model_spec spec;
    const char *message;
} bad_pools[] = {
    {{.model = MODELS "llama3", .ep = 2}, "is a dense model"},
    {{.model = MODELS "mixtral", .ep = 513}, "--ep must be at most 512"},
    {{.model = MODELS "mixtral", .ep = 8, .expert_replicas = 5}, "must be at most 4"},
    {{.model = MODELS "mixtral", .ep = 2, .expert_replicas = 3}, "raise --ep to at least 3"},
    {{.model = MODELS "mixtral", .expert_replicas = 2}, "raise --ep to at least 2"},
    {{.model = MODELS "mixtral", .expert_relay = true}, "relay needs expert hosts"},
};

START_TEST(a_pool_that_cannot_be_is_refused)
{
    struct model_order order;
    struct error err;
    enum status status = model_order_prepare(&order, &bad_pools[_i].spec, &err);
    if (status == STATUS_OK)
        status = model_order_resolve(&order, NULL, &err);
    assert_fails(status, STATUS_INVALID, err, bad_pools[_i].message);
}
END_TEST

START_TEST(a_table_must_fit_the_registry)
{
    struct model_wish wish =
        resolve((struct model_spec){.model = MODELS "mixtral", .ep = 512, .expert_replicas = 4});
    struct model_shape *shape = &wish.version.shape;
    enum control_change change;
    struct error err;
    shape->layer_count = 61;
    shape->moe.expert_count = 256;
    shape->moe.layer_bits[0] = ~7U;
    shape->moe.layer_bits[1] = (1U << 29) - 1;
    assert_ok(model_edit_add(&(struct model_record){0}, &wish, &change, &err), err);
    shape->moe.expert_count = 384;
    assert_fails(model_edit_add(&(struct model_record){0}, &wish, &change, &err), STATUS_INVALID,
                 err, "22272 experts with --expert-replicas 4 on 512 hosts is too large");
}
END_TEST

SUITE(model_source)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_test(tests, the_estimate_from_the_config_is_near_the_packed_size);
    tcase_add_test(tests, a_folder_is_a_new_version_only_if_its_content_or_options_differ);
    tcase_add_test(tests, a_coordinator_that_sees_no_weights_makes_no_new_version);
    tcase_add_test(tests, text_that_changed_since_the_model_was_added_is_refused);
    tcase_add_test(tests, a_bad_spec_is_refused_before_any_file_is_read);
    tcase_add_loop_test(tests, a_pool_that_cannot_be_is_refused, 0, COUNT_OF(bad_pools));
    tcase_add_test(tests, a_table_must_fit_the_registry);
}
