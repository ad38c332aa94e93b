/* test_load.c: what tokenizer_load() reads, and what it refuses. */
#include "samples.h"
#include "support/temp_folder.h"

#define WITH(members) "{" members "," SMALL_MODEL "}"
#define MODEL(members) "{'model':{" members "}}"
#define VOCAB(members) MODEL("'vocab':{" members "},'merges':[]")
#define SPLIT(regex) WITH("'pre_tokenizer':{'type':'Split','pattern':{'Regex':'" regex "'}}")
#define TEMPLATE(single, ids)                             \
    "{'type':'TemplateProcessing','single':[" single "]," \
    "'special_tokens':{'x':{'ids':" ids "}}}"
#define TEXT "{'Sequence':{'id':'A'}}"
#define TOKEN "{'SpecialToken':{'id':'x'}}"
#define NEST(inner) "{'type':'Sequence','normalizers':[" inner "]}"
#define NEST3(inner) NEST(NEST(NEST(inner)))
#define TIMES8(item) item "," item "," item "," item "," item "," item "," item "," item

struct refusal {
    const char *json;
    const char *message;
};

static const struct refusal malformed[] = {
    {"", "ends too soon"},
    {"<html>", "line 1: expected '{'"},
    {"{}", "\"model\" is missing"},
    {"{'\xFF':1}", "not valid UTF-8 at offset 2"},
    {"{'model':{'vocab':{'a':0,'b", "ends too soon"},
    {"{'model':{'vocab':{\n'a':0\n},'merges':[]},\n'x':oops}", "line 4"},
    {MODEL("'vocab':{'a':0}"), "\"merges\" is missing"},
    {VOCAB(""), "the vocabulary is empty"},
    {VOCAB("\n'a':-1"), "line 2: expected an integer"},
    {VOCAB("'a':4294967296"), "expected an integer"},
    {VOCAB("'a':4194304"), "the limit is 4194303"},
    {VOCAB("'a':0,'b':0"), "two tokens have id 0"},
    {VOCAB("'a':0,'a':1"), "\"a\" is listed twice"},
    {VOCAB("'\\ud83d':0"), "surrogate pair"},
    {VOCAB("'\\q':0"), "valid escape"},
    {MODEL("'vocab':{'a':0},'merges':['a a']"), "merge 0 needs \"aa\""},
    {MODEL("'vocab':{'a':0},'merges':['aa']"), "not two tokens"},
    {MODEL("'vocab':{'a':0},'merges':[['a']]"), "expected ','"},
    {WITH("'added_tokens':[{'id':9}]"), "added_tokens[0]: a token has no \"content\""},
    {WITH("'normalizer':{}"), "normalizer: \"type\" is missing"},
    {WITH("'normalizer':{'type':'Replace','pattern':{'String':''},'content':''}"), "has 0 bytes"},
    {WITH("'pre_tokenizer':{'type':'Metaspace','replacement':'ab'}"), "one character"},
    {SPLIT("(a"), "regular expression \"(a\": missing closing parenthesis"},
    {WITH("'post_processor':" TEMPLATE(TOKEN "," TEXT, "[77]")), "id 77"},
    {WITH("'post_processor':" TEMPLATE(TOKEN "," TEXT, "[-1]")), "bad id"},
    {WITH("'post_processor':" TEMPLATE(TOKEN, "[0]")), "the text once"},
};

static const struct refusal unsupported[] = {
    {MODEL("'type':'Unigram','vocab':[['a',0.5]]"), "Unigram"},
    {MODEL("'dropout':0.1"), "dropout"},
    {MODEL("'end_of_word_suffix':'</w>'"), "end_of_word_suffix"},
    {WITH("'normalizer':{'type':'Precompiled'}"), "normalizer: type \"Precompiled\""},
    {WITH("'normalizer':" NEST3(NEST3(NEST3("")))), "nested over 8 deep"},
    {WITH("'normalizer':" NEST(TIMES8(TIMES8("{'type':'Strip'}")))), "more than 64 steps"},
    {WITH("'pre_tokenizer':{'type':'UnicodeScripts'}"), "pre_tokenizer: type \"UnicodeScripts\""},
    {WITH("'pre_tokenizer':{'type':'Punctuation','behavior':'Odd'}"), "behavior \"Odd\""},
    {WITH("'post_processor':{'type':'BertProcessing'}"), "BertProcessing"},
    {WITH("'decoder':{'type':'WordPiece'}"), "decoder: type \"WordPiece\""},
    {WITH("'decoder':{'type':'Strip','content':' ','stop':1}"), "Strip is supported only"},
    {SPLIT("\\\\h+"), "construct \\h"},
    {SPLIT("[a-z&&b]"), "construct &&"},
    {SPLIT("(?m:.)"), "construct (?m"},
    {SPLIT("a{1,3}+"), "construct {1,3}+"},
};

static void assert_refused(const struct refusal *refusal, enum status status)
{
    put_json("tokenizer.json", refusal->json);
    struct tokenizer *tokenizer = NULL;
    struct error err;
    assert_fails(tokenizer_load(".", &tokenizer, &err), status, err, refusal->message);
    ck_assert_ptr_nonnull(strstr(err.message, "tokenizer.json"));
    ck_assert_ptr_null(tokenizer);
}

START_TEST(malformed_file_is_refused_with_the_cause)
{
    assert_refused(&malformed[_i], STATUS_INVALID);
}
END_TEST

START_TEST(unsupported_feature_is_refused_by_name)
{
    assert_refused(&unsupported[_i], STATUS_UNSUPPORTED);
}
END_TEST

START_TEST(missing_file_names_the_remedy)
{
    struct tokenizer *tokenizer = NULL;
    struct error err;
    assert_fails(tokenizer_load(".", &tokenizer, &err), STATUS_NOT_FOUND, err, "save_pretrained");
}
END_TEST

START_TEST(file_cut_at_any_byte_is_refused)
{
    char json[] = "{'model':{'vocab':{'\\u00e9':0,'\\\\':1,'é\\\\':2},'merges':[['é','\\\\']]}}";
    tokenizer_destroy(load_json(json));
    for (size_t size = strlen(json); size-- > 0;) {
        json[size] = '\0';
        assert_refused(&(struct refusal){json, ""}, STATUS_INVALID);
    }
}
END_TEST

START_TEST(bom_escapes_and_any_member_order_read_the_same)
{
    struct tokenizer *tokenizer = load_json(
        "\xEF\xBB\xBF{ 'x' : {'model':'}]\\''},\r\n 'model' : {\r\n 'merges' : [ '#version: 0.2',"
        " [ '\\ud83d\\uDC1F' , '\\n' ] ] ,\r\n 'vocab' : { '🐟' : 0 , '\\u000a' : 1, '🐟\\n' : 7,"
        " '\\/' : 2 } } }\r\n");
    assert_encodes(tokenizer, "🐟\n/\n", true, "7 2 1");
    ck_assert_uint_eq(tokenizer_vocab_size(tokenizer), 8);
    ck_assert_uint_eq(tokenizer_eos_id(tokenizer), TOKEN_NONE);
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(template_goes_on_both_sides_only_on_request)
{
    struct tokenizer *tokenizer =
        load_json(WITH("'post_processor':" TEMPLATE(TOKEN "," TEXT "," TOKEN, "[3,4]")));
    assert_encodes(tokenizer, "ab", true, "3 4 2 3 4");
    assert_encodes(tokenizer, "ab", false, "2");
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(config_adds_tokens_and_replaces_flags)
{
    put_json("tokenizer_config.json",
             "{'added_tokens_decoder':{'5':{'content':'<x>','special':true,'rstrip':true},"
             "'9':{'content':'<y>'}},'eos_token':{'content':'c'},'pad_token':'<p>',"
             "'additional_special_tokens':['<q>','<y>']}");
    struct tokenizer *tokenizer = load_json(WITH("'added_tokens':[{'id':5,'content':'<x>'}]"));
    assert_encodes(tokenizer, "<x>  a<y> <p><q>", true, "5 0 9 4 10 11");
    ck_assert_uint_eq(tokenizer_eos_id(tokenizer), 3);
    ck_assert(tokenizer_is_special(tokenizer, 3) && tokenizer_is_special(tokenizer, 5));
    ck_assert(!tokenizer_is_special(tokenizer, 9) && !tokenizer_is_special(tokenizer, 1000));
    tokenizer_destroy(tokenizer);
}
END_TEST

START_TEST(malformed_config_is_refused_by_its_name)
{
    put_json("tokenizer.json", "{" SMALL_MODEL "}");
    put_json("tokenizer_config.json", "{'added_tokens_decoder':{'five':{'content':'x'}}}");
    struct tokenizer *tokenizer = NULL;
    struct error err;
    assert_fails(tokenizer_load(".", &tokenizer, &err), STATUS_INVALID, err,
                 "tokenizer_config.json: added_tokens_decoder: \"five\" is not an id");
}
END_TEST

SUITE(load)
{
    tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave);
    tcase_add_loop_test(tests, malformed_file_is_refused_with_the_cause, 0, COUNT_OF(malformed));
    tcase_add_loop_test(tests, unsupported_feature_is_refused_by_name, 0, COUNT_OF(unsupported));
    tcase_add_test(tests, missing_file_names_the_remedy);
    tcase_add_test(tests, file_cut_at_any_byte_is_refused);
    tcase_add_test(tests, bom_escapes_and_any_member_order_read_the_same);
    tcase_add_test(tests, template_goes_on_both_sides_only_on_request);
    tcase_add_test(tests, config_adds_tokens_and_replaces_flags);
    tcase_add_test(tests, malformed_config_is_refused_by_its_name);
}
