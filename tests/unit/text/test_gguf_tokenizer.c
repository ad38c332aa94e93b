/* test_gguf_tokenizer.c: what each of a GGUF file's tokenizer keys does. tests/reference has real
 * vocabularies. */
#include "support/gguf_builder.h"
#include "support/temp_folder.h"
#include "text/samples.h"
#include "text/split_rules.h"

#define KEY(name) "tokenizer.ggml." name

struct token {
    const char *text;
    uint32_t type;
    float score;
};

static struct error err;
static struct gguf_builder builder;
static struct tokenizer *tokenizer;

static void add_tokens(const char *model, const struct token *tokens, size_t count)
{
    add_gguf_string(&builder, KEY("model"), model);
    put_gguf_array(&builder, KEY("tokens"), GGUF_STRING, count);
    for (size_t i = 0; i < count; i++)
        put_gguf_string(&builder, tokens[i].text);
    put_gguf_array(&builder, KEY("token_type"), GGUF_I32, count);
    for (size_t i = 0; i < count; i++)
        put_gguf_integer(&builder, tokens[i].type, 4);
    put_gguf_array(&builder, KEY("scores"), GGUF_F32, count);
    for (size_t i = 0; i < count; i++)
        ck_assert(bytes_append(&builder.body, &tokens[i].score, 4));
}

static void add_sentencepiece(void)
{
    static const struct token tokens[] = {
        {"<unk>", 2, 0}, {"<s>", 3, 0},  {"</s>", 1, 0}, {"<0x21>", 6, 0}, {"▁", 1, -9},
        {"a", 1, -9},    {"b", 1, -9},   {"c", 1, -9},   {"bc", 1, -2},    {"ab", 1, -2},
        {"ca", 1, -1},   {"[u]", 4, -9}, {"aa", 5, 0},   {"a", 1, 0},      {"\xFF", 1, 0},
    };
    add_tokens("llama", tokens, COUNT_OF(tokens));
}

static void add_byte_level(const char *rule, const char *merge)
{
    static const struct token tokens[] = {
        {"a", 1, 0}, {"b", 1, 0}, {"ab", 1, 0}, {"ba", 1, 0}, {"<|end|>", 1, 0}, {"Ġ", 1, 0},
        {"ü", 4, 0}, {"Ì", 1, 0}, {"Ī", 1, 0},  {"u", 1, 0},  {"Ã", 1, 0},       {"¤", 1, 0},
    };
    add_tokens("gpt2", tokens, COUNT_OF(tokens));
    if (rule != NULL)
        add_gguf_string(&builder, KEY("pre"), rule);
    add_gguf_integer(&builder, KEY("bos_token_id"), GGUF_U32, 4);
    put_gguf_array(&builder, KEY("merges"), GGUF_STRING, 1);
    put_gguf_string(&builder, merge);
}

static enum status load(void)
{
    tokenizer_destroy(tokenizer);
    tokenizer = NULL;
    save_gguf(&builder, "m.gguf", 0);
    return tokenizer_load("m.gguf", &tokenizer, &err);
}

static void release(void)
{
    tokenizer_destroy(tokenizer);
    tokenizer = NULL;
}

static void assert_decodes(const uint32_t *ids, size_t count, const char *expected)
{
    struct bytes text = {0};
    assert_ok(tokenizer_decode(tokenizer, ids, count, true, &text, &err), err);
    ck_assert_str_eq(text.data, expected);
    bytes_free(&text);
}

START_TEST(sentencepiece_merges_the_best_score_then_the_leftmost)
{
    add_sentencepiece();
    assert_ok(load(), err);
    assert_encodes(tokenizer, "abc", false, "4 9 7");
    assert_encodes(tokenizer, "bca", false, "4 6 10");
    assert_encodes(tokenizer, "a!??b", false, "4 5 3 0 6");
}
END_TEST

START_TEST(token_types_decide_what_is_parsed_and_shown)
{
    add_sentencepiece();
    assert_ok(load(), err);
    assert_encodes(tokenizer, "aa</s>[u]", true, "1 4 5 5 2 11");
    assert_encodes(tokenizer, "<s>[u]", false, "4 0 11");
    assert_decodes((uint32_t[]){1, 4, 5, 4, 3, 11, 12, 13, 14, 2}, 10, "a ![u]");
    ck_assert_uint_eq(tokenizer_eos_id(tokenizer), 2);
    ck_assert_ptr_null(tokenizer_chat_template(tokenizer));
}
END_TEST

START_TEST(keys_override_the_defaults)
{
    add_sentencepiece();
    add_gguf_integer(&builder, KEY("add_bos_token"), GGUF_BOOL, 0);
    add_gguf_integer(&builder, KEY("add_eos_token"), GGUF_BOOL, 1);
    add_gguf_integer(&builder, KEY("add_space_prefix"), GGUF_BOOL, 0);
    add_gguf_integer(&builder, KEY("eos_token_id"), GGUF_U32, 1);
    add_gguf_integer(&builder, KEY("unknown_token_id"), GGUF_U32, UINT32_MAX);
    add_gguf_string(&builder, "tokenizer.chat_template", "{{ messages }}");
    assert_ok(load(), err);
    assert_encodes(tokenizer, "a?", true, "5 0 1");
    assert_decodes((uint32_t[]){4, 5}, 2, " a");
    ck_assert_str_eq(tokenizer_chat_template(tokenizer), "{{ messages }}");

    add_sentencepiece();
    add_gguf_string(&builder, KEY("metaspace.prepend_scheme"), "first");
    assert_ok(load(), err);
    assert_encodes(tokenizer, "a[u]a", false, "4 5 11 5");
}
END_TEST

START_TEST(the_rule_brings_its_defaults)
{
    add_byte_level("gpt-2", "a b");
    assert_ok(load(), err);
    assert_encodes(tokenizer, "ba abü<|end|>", true, "1 0 5 2 6 4");
    assert_decodes((uint32_t[]){5, 6, 4}, 3, " ü");
    add_byte_level("LLAMA-BPE", "a b");
    assert_ok(load(), err);
    assert_encodes(tokenizer, "ba", true, "4 3");
    add_byte_level("qwen2", "a b");
    assert_ok(load(), err);
    assert_encodes(tokenizer, "a\u0308", true, "10 11");
    add_byte_level("qwen2", "a b");
    add_gguf_integer(&builder, KEY("normalizer.nfc"), GGUF_BOOL, 0);
    assert_ok(load(), err);
    assert_encodes(tokenizer, "a\u0308", true, "0 7 8");
}
END_TEST

START_TEST(an_old_file_loads_without_a_rule_and_with_a_stray_merge)
{
    add_byte_level(NULL, "a z");
    assert_ok(load(), err);
    ck_assert_str_eq(split_rule_of(tokenizer)->names[0], "default");
    assert_encodes(tokenizer, "ab", false, "0 1");
    add_byte_level(NULL, "a b");
    add_gguf_string(&builder, "general.architecture", "gpt2");
    assert_ok(load(), err);
    ck_assert_str_eq(split_rule_of(tokenizer)->names[0], "gpt-2");
}
END_TEST

START_TEST(rules_without_a_sample_compile)
{
    const char *names[] = {"dbrx", "gpt-4o", "kimi-k2", "seed-coder", "viking", "falcon"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        add_byte_level(names[i], "a b");
        assert_ok(load(), err);
        assert_encodes(tokenizer, "ab a", false, "2 5 0");
        ck_assert_str_eq(split_rule_of(tokenizer)->names[0], names[i]);
    }
}
END_TEST

START_TEST(a_published_pipeline_has_its_rules_name)
{
    const char *styles[][2] = {{"gpt2", "gpt-2"}, {"smollm", "smollm"}, {"llama3", "llama-bpe"},
                               {"qwen", "qwen2"}, {"nemo", "tekken"},   {"deepseek", "deepseek-v3"},
                               {"mistral", ""}};
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        tokenizer = load_style(styles[i][0]);
        const struct split_rule *rule = split_rule_of(tokenizer);
        ck_assert_str_eq(rule != NULL ? rule->names[0] : "", styles[i][1]);
        release();
    }
}
END_TEST

START_TEST(what_cannot_be_read_is_refused_by_name)
{
    assert_fails(load(), STATUS_INVALID, err, "m.gguf holds no tokenizer");
    add_gguf_string(&builder, KEY("model"), "t5");
    assert_fails(load(), STATUS_UNSUPPORTED, err, "tokenizer 't5'");
    add_byte_level("superbpe", "a b");
    assert_fails(load(), STATUS_UNSUPPORTED, err, "pre-tokenizer 'superbpe'");
    add_byte_level("gpt-2", "ab");
    assert_fails(load(), STATUS_CORRUPT, err, "m.gguf: merge 0 is not two tokens");
    add_byte_level("gpt-2", "a b");
    add_gguf_integer(&builder, KEY("add_eos_token"), GGUF_BOOL, 1);
    assert_fails(load(), STATUS_CORRUPT, err, "add_eos_token is true, but");
    add_tokens("llama", &(struct token){"a", 1, __builtin_nanf("")}, 1);
    add_gguf_integer(&builder, KEY("add_bos_token"), GGUF_BOOL, 0);
    assert_fails(load(), STATUS_CORRUPT, err, "score of token 0");
    add_gguf_string(&builder, KEY("model"), "llama");
    put_gguf_array(&builder, KEY("tokens"), GGUF_STRING, 1);
    put_gguf_string(&builder, "a");
    put_gguf_array(&builder, KEY("token_type"), GGUF_I32, 0);
    assert_fails(load(), STATUS_CORRUPT, err, "0 entries for 1 tokens");
}
END_TEST

START_TEST(embedded_json_counts_only_in_our_own_files)
{
    for (int ours = 0; ours < 2; ours++) {
        add_byte_level("gpt-2", "a b");
        add_gguf_string(&builder, "tokenizer.huggingface.json",
                        "{\"model\":{\"vocab\":{\"b\":0,\"a\":1},\"merges\":[]}}");
        add_gguf_string(&builder, "shoal.tokenizer_config", "{\"eos_token\":\"a\"}");
        if (ours)
            add_gguf_integer(&builder, "shoal.format_version", GGUF_U32, 1);
        assert_ok(load(), err);
        assert_encodes(tokenizer, "b", false, ours ? "0" : "1");
        ck_assert_uint_eq(tokenizer_eos_id(tokenizer), ours ? 1 : TOKEN_NONE);
    }
}
END_TEST

START_TEST(a_folders_template_comes_from_its_file_or_else_its_config)
{
    put_json("tokenizer_config.json", "{'chat_template':[{'name':'tools','template':'1'},"
                                      "{'name':'default','template':'2'}]}");
    tokenizer = load_json("{" SMALL_MODEL "}");
    ck_assert_str_eq(tokenizer_chat_template(tokenizer), "2");
    release();
    put_file("chat_template.jinja", "3");
    tokenizer = load_json("{" SMALL_MODEL "}");
    ck_assert_str_eq(tokenizer_chat_template(tokenizer), "3");
}
END_TEST

SUITE(gguf_tokenizer)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_checked_fixture(tests, NULL, release);
    tcase_add_test(tests, sentencepiece_merges_the_best_score_then_the_leftmost);
    tcase_add_test(tests, token_types_decide_what_is_parsed_and_shown);
    tcase_add_test(tests, keys_override_the_defaults);
    tcase_add_test(tests, the_rule_brings_its_defaults);
    tcase_add_test(tests, an_old_file_loads_without_a_rule_and_with_a_stray_merge);
    tcase_add_test(tests, rules_without_a_sample_compile);
    tcase_add_test(tests, a_published_pipeline_has_its_rules_name);
    tcase_add_test(tests, what_cannot_be_read_is_refused_by_name);
    tcase_add_test(tests, embedded_json_counts_only_in_our_own_files);
    tcase_add_test(tests, a_folders_template_comes_from_its_file_or_else_its_config);
}
