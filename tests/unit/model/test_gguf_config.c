/* test_gguf_config.c: what a GGUF file's header says, and how a wrong one is refused. */
#include <math.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/macros.h"
#include "folders.h"
#include "kernels/half.h"
#include "support/gguf_builder.h"

#define EDITED "edited.gguf"
#define PART(number) "split/model-0000" #number "-of-00003.gguf"

enum {
    KEY_COUNT_AT = 16,
    FIRST_KEY_AT = 24,
    BEGIN_TOKEN = 263,
    END_TOKEN = 264,
};

static struct error err;

static void copy_file(const char *from, const char *to)
{
    struct bytes file;
    assert_ok(file_read(from, GIB, &file, &err), err);
    assert_ok(file_write_atomic(to, file.data, file.size, &err), err);
    bytes_free(&file);
}

static void start_from(const char *name)
{
    struct path path;
    assert_ok(path_format(&path, &err, "%s/%s/model.gguf", tiny_model("gguf").text, name), err);
    copy_file(path.text, EDITED);
}

/* Writes over the bytes that lie `skip` after the start of a text, if the file has it. */
static bool overwrite(const char *path, const char *text, size_t skip, const void *data,
                      size_t size)
{
    struct bytes file;
    char stored[sizeof(uint64_t) + GGUF_MAX_NAME_BYTES + 1];
    const uint64_t length = strlen(text);
    memcpy(stored, &length, sizeof length);
    memcpy(stored + sizeof length, text, length + 1);
    assert_ok(file_read(path, GIB, &file, &err), err);
    char *found = memmem(file.data, file.size, stored, sizeof length + length);
    if (found != NULL)
        memcpy(found + sizeof length + skip, data, size);
    assert_ok(file_write_atomic(path, file.data, file.size, &err), err);
    bytes_free(&file);
    return found != NULL;
}

static bool hide(const char *path, const char *name)
{
    static char initial = 'A'; /* A key may be hidden twice, and no two may be equal. */
    initial++;
    return overwrite(path, name, 0, &initial, 1);
}

/* Puts the builder's one key in place of any of that name. */
static void put_key(const char *path, const char *key, struct gguf_builder *builder)
{
    struct gguf *old = NULL;
    struct bytes file;
    struct bytes out = {0};
    hide(path, key);
    assert_ok(gguf_open(path, &old, &err), err);
    assert_ok(file_read(path, GIB, &file, &err), err);
    file.data[KEY_COUNT_AT]++;
    bool whole = bytes_append(&out, file.data, FIRST_KEY_AT) &&
                 bytes_append(&out, builder->body.data, builder->body.size) &&
                 bytes_append(&out, file.data + FIRST_KEY_AT, old->header_bytes - FIRST_KEY_AT);
    while (whole && out.size % old->alignment != 0)
        whole = bytes_append(&out, "", 1);
    ck_assert(whole &&
              bytes_append(&out, file.data + old->data_offset, file.size - old->data_offset));
    assert_ok(file_write_atomic(path, out.data, out.size, &err), err);
    bytes_free(&out);
    bytes_free(&file);
    bytes_free(&builder->body);
    gguf_close(old);
}

static void set_number(const char *path, const char *key, double value)
{
    struct gguf_builder builder = {0};
    if (value == floor(value))
        add_gguf_integer(&builder, key, GGUF_I64, (uint64_t)(int64_t)value);
    else
        add_gguf_integer(&builder, key, GGUF_F32, float_bits((float)value));
    put_key(path, key, &builder);
}

static void set_text(const char *key, const char *text)
{
    struct gguf_builder builder = {0};
    add_gguf_string(&builder, key, text);
    put_key(EDITED, key, &builder);
}

static struct model_config read_config(void)
{
    struct model_config config;
    assert_ok(model_config_read(EDITED, &config, &err), err);
    return config;
}

static void assert_refused(const char *path, enum status status, const char *text)
{
    struct model *model = NULL;
    assert_fails(model_open(path, &(struct model_options){.cache_dir = "cache"}, &model, &err),
                 status, err, text);
    assert_mentions(err, ".gguf");
    ck_assert_ptr_null(strstr(err.message, "config.json"));
}

START_TEST(sampling_is_greedy_unless_the_file_says_how_to_sample)
{
    start_from("llama");
    set_number(EDITED, "general.sampling.penalty_repeat", 1.25);
    struct sampling_defaults sampling = read_config().sampling;
    ck_assert(sampling.temperature == 0.6F && sampling.top_p == 0.9F && sampling.top_k == 50);
    ck_assert(sampling.repetition_penalty == 1.25F);
    set_number(EDITED, "general.sampling.top_k", 0);
    ck_assert_uint_eq(read_config().sampling.top_k, 0);
    start_from("qwen2");
    sampling = read_config().sampling;
    ck_assert(sampling.temperature == 0 && sampling.top_k == 0 && sampling.top_p == 1);
}
END_TEST

START_TEST(end_tokens_come_from_three_keys_and_from_known_control_tokens)
{
    start_from("qwen2");
    set_number(EDITED, "tokenizer.ggml.eos_token_id", 7);
    set_number(EDITED, "tokenizer.ggml.eot_token_id", 9);
    set_number(EDITED, "tokenizer.ggml.eom_token_id", 7);
    struct model_config config = read_config();
    ck_assert_uint_eq(config.end_token_count, 3);
    ck_assert_mem_eq(config.end_tokens, ((uint32_t[]){7, 9, END_TOKEN}), 3 * sizeof(uint32_t));
    set_number(EDITED, "tokenizer.ggml.eos_token_id", UINT32_MAX);
    set_number(EDITED, "tokenizer.ggml.eom_token_id", BEGIN_TOKEN);
    ck_assert(hide(EDITED, "<|end|>"));
    config = read_config();
    ck_assert_uint_eq(config.end_token_count, 2);
    ck_assert_mem_eq(config.end_tokens, ((uint32_t[]){9, BEGIN_TOKEN}), 2 * sizeof(uint32_t));
}
END_TEST

START_TEST(an_end_token_need_not_be_typed_as_a_control_token)
{
    start_from("qwen2");
    set_number(EDITED, "tokenizer.ggml.eos_token_id", 7);
    const char *key = "tokenizer.ggml.token_type";
    const size_t array_start = strlen(key) + 2 * sizeof(uint32_t) + sizeof(uint64_t);
    const int32_t normal = 1;
    ck_assert(
        overwrite(EDITED, key, array_start + END_TOKEN * sizeof normal, &normal, sizeof normal));
    const struct model_config config = read_config();
    ck_assert_uint_eq(config.end_token_count, 2);
    ck_assert_uint_eq(config.end_tokens[1], END_TOKEN);
}
END_TEST

static struct gating gating_without_groups(uint32_t experts, uint32_t vocabulary, bool says_one)
{
    static const char *const sizes[] = {"deepseek2.context_length",
                                        "deepseek2.block_count",
                                        "deepseek2.embedding_length",
                                        "deepseek2.feed_forward_length",
                                        "deepseek2.expert_feed_forward_length",
                                        "deepseek2.attention.head_count",
                                        "deepseek2.attention.kv_lora_rank",
                                        "deepseek2.attention.value_length",
                                        "deepseek2.rope.dimension_count"};
    struct gguf_builder builder = {0};
    add_gguf_string(&builder, "general.architecture", "deepseek2");
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        add_gguf_integer(&builder, sizes[i], GGUF_U32, 32);
    add_gguf_integer(&builder, "deepseek2.attention.key_length", GGUF_U32, 64);
    add_gguf_integer(&builder, "deepseek2.attention.layer_norm_rms_epsilon", GGUF_F32,
                     float_bits(1e-6F));
    add_gguf_integer(&builder, "deepseek2.expert_gating_func", GGUF_U32, 2);
    add_gguf_integer(&builder, "deepseek2.expert_used_count", GGUF_U32, 8);
    add_gguf_integer(&builder, "deepseek2.expert_count", GGUF_U32, experts);
    if (says_one)
        add_gguf_integer(&builder, "deepseek2.expert_group_count", GGUF_U32, 1);
    add_gguf_matrix(&builder, "token_embd.weight", 1, vocabulary, 0);
    save_gguf(&builder, EDITED, 0);
    return read_config().description.moe.gating;
}

START_TEST(deepseeks_own_sizes_imply_the_groups_that_old_files_lack)
{
    const struct gating gating = gating_without_groups(256, 129280, false);
    ck_assert(gating.group_count == 8 && gating.top_groups == 4);
    ck_assert_uint_le(gating_without_groups(256, 129280, true).group_count, 1);
    ck_assert_uint_le(gating_without_groups(384, 129280, false).group_count, 1);
    ck_assert_uint_le(gating_without_groups(256, 163840, false).group_count, 1);
}
END_TEST

START_TEST(a_window_applies_to_the_layers_of_its_pattern)
{
    const char *key = "llama.attention.sliding_window_pattern";
    start_from("llama-fused");
    set_number(EDITED, "llama.attention.sliding_window", 45);
    struct model_config config = read_config();
    ck_assert_str_eq(config.family, "mistral");
    ck_assert(config.description.windows[0] == 45 && config.description.windows[1] == 45);
    struct gguf_builder builder = {0};
    put_gguf_array(&builder, key, GGUF_BOOL, 2);
    put_gguf_integer(&builder, 0x0100, 2);
    put_key(EDITED, key, &builder);
    config = read_config();
    ck_assert(config.description.windows[0] == 0 && config.description.windows[1] == 45);
    set_number(EDITED, key, 2);
    config = read_config();
    ck_assert(config.description.windows[0] == 45 && config.description.windows[1] == 0);
}
END_TEST

START_TEST(rope_has_ggufs_defaults_and_its_older_keys)
{
    start_from("mixtral-numbered");
    ck_assert(hide(EDITED, "llama.rope.freq_base"));
    set_number(EDITED, "llama.rope.scale_linear", 2.5);
    struct rope_description rope = read_config().description.rope;
    ck_assert(rope.kind == ROPE_LINEAR && rope.factor == 2.5 && rope.theta == 10000);
    set_text("llama.rope.scaling.type", "none");
    ck_assert_int_eq(read_config().description.rope.kind, ROPE_PLAIN);

    start_from("qwen2");
    const double usual = read_config().description.rope.attention_factor;
    set_number(EDITED, "qwen2.rope.scaling.yarn_attn_factor", 0.875);
    set_number(EDITED, "qwen2.rope.scaling.attn_factor", 1.5);
    ck_assert(read_config().description.rope.attention_factor == usual * 1.5);
}
END_TEST

START_TEST(layers_that_predict_further_tokens_are_left_out)
{
    start_from("deepseek-lite");
    set_number(EDITED, "deepseek2.nextn_predict_layers", 1);
    struct model *model = open_model(EDITED, (struct model_options){0});
    ck_assert_uint_eq(model->config.description.layer_count, 1);
    model_close(model);
}
END_TEST

static const struct {
    const char *model, *key;
    double value; /* NAN to remove the key, or to use the text. */
    const char *text;
    enum status status;
    const char *message;
} wrong_keys[] = {
    {"qwen2", "general.architecture", NAN, "gemma3", STATUS_UNSUPPORTED,
     "\"gemma3\" is not supported; these are: llama, qwen2,"},
    {"qwen2", "general.type", NAN, "adapter", STATUS_UNSUPPORTED, "not a whole model"},
    {"qwen2", "qwen2.block_count", NAN, NULL, STATUS_CORRUPT, "qwen2.block_count"},
    {"qwen2", "qwen2.block_count", NAN, "two", STATUS_CORRUPT, "qwen2.block_count"},
    {"qwen2", "qwen2.block_count", 257, NULL, STATUS_INVALID, "\"qwen2.block_count\""},
    {"qwen2", "qwen2.block_count", 3, NULL, STATUS_INVALID,
     "lacks the tensor blk.2.attn_norm.weight, which the file's metadata"},
    {"qwen2", "qwen2.block_count", 1, NULL, STATUS_INVALID, "has the tensor blk.1."},
    {"qwen2", "qwen2.attention.head_count", 0, NULL, STATUS_INVALID,
     "\"qwen2.attention.head_count\""},
    {"qwen2", "qwen2.attention.head_count_kv", 3, NULL, STATUS_INVALID,
     "\"qwen2.attention.head_count_kv\" (3) must divide \"qwen2.attention.head_count\" (4)"},
    {"qwen2", "qwen2.feed_forward_length", 96, NULL, STATUS_INVALID,
     "blk.0.ffn_gate.weight has the shape [64, 64]"},
    {"qwen2", "qwen2.rope.dimension_count", 8, NULL, STATUS_UNSUPPORTED,
     "\"qwen2.rope.dimension_count\" of 8"},
    {"qwen2", "qwen2.rope.scaling.type", NAN, "longrope", STATUS_UNSUPPORTED, "\"longrope\""},
    {"qwen2", "qwen2.rope.scaling.factor", 0.5, NULL, STATUS_INVALID,
     "\"qwen2.rope.scaling.factor\" must be at least 1"},
    {"qwen2", "qwen2.attention.causal", 0, NULL, STATUS_UNSUPPORTED, "qwen2.attention.causal"},
    {"qwen2", "token_embd.weight", NAN, NULL, STATUS_INVALID, "needs a matrix token_embd.weight"},
    {"qwen3", "qwen3.attention.value_length", 8, NULL, STATUS_UNSUPPORTED, "it must be 16"},
    {"gpt2", "gpt2.attention.head_count", 3, NULL, STATUS_INVALID,
     "\"gpt2.attention.head_count\" (3) must divide \"gpt2.embedding_length\""},
    {"mixtral-numbered", "llama.expert_used_count", 5, NULL, STATUS_INVALID,
     "\"llama.expert_used_count\" (5) must not exceed \"llama.expert_count\""},
    {"granite-moe", "blk.1.ffn_up_exps.weight", NAN, NULL, STATUS_INVALID,
     "lacks the tensor blk.1.ffn_up_exps.weight"},
    {"deepseek-v3", "deepseek2.expert_gating_func", 1, NULL, STATUS_UNSUPPORTED, "DeepSeek-V2"},
    {"deepseek-v3", "deepseek2.attention.key_length_mla", 40, NULL, STATUS_UNSUPPORTED,
     "\"deepseek2.attention.key_length_mla\" less \"deepseek2.rope.dimension_count\" of 24"},
};

START_TEST(a_wrong_key_is_refused_by_its_own_name)
{
    start_from(wrong_keys[_i].model);
    if (wrong_keys[_i].text != NULL)
        set_text(wrong_keys[_i].key, wrong_keys[_i].text);
    else if (isnan(wrong_keys[_i].value))
        ck_assert(hide(EDITED, wrong_keys[_i].key));
    else
        set_number(EDITED, wrong_keys[_i].key, wrong_keys[_i].value);
    assert_refused(EDITED, wrong_keys[_i].status, wrong_keys[_i].message);
}
END_TEST

static void set_matrix_type(const char *name, uint32_t type)
{
    const size_t sizes = sizeof(uint32_t) + 2 * sizeof(uint64_t);
    ck_assert(overwrite(EDITED, name, strlen(name) + sizes, &type, sizeof type));
}

static void set_first_word(const char *name, uint32_t word)
{
    struct gguf *header = NULL;
    struct bytes file;
    assert_ok(gguf_open(EDITED, &header, &err), err);
    assert_ok(file_read(EDITED, GIB, &file, &err), err);
    memcpy(file.data + gguf_find_tensor(header, name)->offset, &word, sizeof word);
    assert_ok(file_write_atomic(EDITED, file.data, file.size, &err), err);
    bytes_free(&file);
    gguf_close(header);
}

START_TEST(damaged_and_unsupported_tensors_are_refused)
{
    start_from("llama");
    set_first_word("blk.0.ffn_up.weight", 0x7c00);
    assert_refused(EDITED, STATUS_CORRUPT, "blk.0.ffn_up.weight holds a NaN or an infinity");
    set_first_word("rope_freqs.weight", 0);
    assert_refused(EDITED, STATUS_CORRUPT, "rope_freqs.weight must hold 16 positive numbers");
    start_from("llama");
    set_matrix_type("blk.0.ffn_up.weight", 14);
    assert_refused(EDITED, STATUS_CORRUPT, "blk.0.ffn_up.weight overlaps another");
    set_matrix_type("blk.0.ffn_up.weight", 22);
    assert_refused(EDITED, STATUS_UNSUPPORTED, "blk.0.ffn_up.weight has the type IQ2_S");
    start_from("qwen2");
    struct stat info;
    ck_assert(stat(EDITED, &info) == 0 && truncate(EDITED, info.st_size - 40) == 0);
    assert_refused(EDITED, STATUS_CORRUPT, "is truncated");
}
END_TEST

START_TEST(a_vocabulary_alone_is_no_model)
{
    struct gguf_builder builder = {0};
    add_gguf_string(&builder, "general.architecture", "llama");
    save_gguf(&builder, EDITED, 0);
    assert_refused(EDITED, STATUS_INVALID, "holds no weights");
}
END_TEST

static bool is_same_model(const char *path, const struct model *other)
{
    struct model *model = open_model(path, (struct model_options){0});
    const bool same = !memcmp(model->fingerprint, other->fingerprint, sizeof other->fingerprint);
    model_close(model);
    return same;
}

START_TEST(the_fingerprint_is_of_every_part_and_of_nothing_beside_them)
{
    struct model *model =
        open_model(tiny_model("gguf/mistral-split").text, (struct model_options){0});
    copy_tiny_model("gguf/mistral-split", "split");
    write_text("split/config.json", "{}");
    ck_assert(is_same_model("split", model) && is_same_model(PART(2), model));
    set_number(PART(3), "note", 1);
    ck_assert(!is_same_model(PART(1), model));
    model_close(model);
}
END_TEST

START_TEST(missing_and_mismatched_parts_are_refused)
{
    copy_tiny_model("gguf/mistral-split", "split");
    copy_file(PART(1), EDITED);
    assert_refused(EDITED, STATUS_INVALID,
                   "is part 1 of 3 of its model, but is named as part 1 of 1");
    ck_assert_int_eq(rename(PART(3), EDITED), 0);
    assert_refused(PART(1), STATUS_NOT_FOUND, PART(3) " is missing");
    copy_file(PART(2), PART(3));
    assert_refused(PART(1), STATUS_INVALID, "is part 2 of 3 of its model, but is named as part 3");
    set_number(PART(3), "split.no", 2);
    assert_refused(PART(1), STATUS_CORRUPT, "hold 24 tensors, not the 21");
    copy_file(EDITED, PART(3));
    set_number(PART(3), "split.tensors.count", 30);
    assert_refused(PART(1), STATUS_CORRUPT, "a model of 30 tensors");
}
END_TEST

SUITE(gguf_config)
{
    use_scratch_folder(tests);
    tcase_add_test(tests, sampling_is_greedy_unless_the_file_says_how_to_sample);
    tcase_add_test(tests, end_tokens_come_from_three_keys_and_from_known_control_tokens);
    tcase_add_test(tests, an_end_token_need_not_be_typed_as_a_control_token);
    tcase_add_test(tests, deepseeks_own_sizes_imply_the_groups_that_old_files_lack);
    tcase_add_test(tests, a_window_applies_to_the_layers_of_its_pattern);
    tcase_add_test(tests, rope_has_ggufs_defaults_and_its_older_keys);
    tcase_add_test(tests, layers_that_predict_further_tokens_are_left_out);
    tcase_add_loop_test(tests, a_wrong_key_is_refused_by_its_own_name, 0, COUNT_OF(wrong_keys));
    tcase_add_test(tests, damaged_and_unsupported_tensors_are_refused);
    tcase_add_test(tests, a_vocabulary_alone_is_no_model);
    tcase_add_test(tests, the_fingerprint_is_of_every_part_and_of_nothing_beside_them);
    tcase_add_test(tests, missing_and_mismatched_parts_are_refused);
}
