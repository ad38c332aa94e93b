/* split_rules.c: the table of rules. Each expression is the one in its models' tokenizer.json. */
#include "text/split_rules.h"

#include <stdlib.h>
#include <strings.h>

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define NOT_HAN(class) "(?:(?!\\p{Han})" class ")"
#define DIGIT "\\p{N}"
#define THREE_DIGITS "\\p{N}{1,3}"
#define LINE_BREAK "[\\r\\n]"
#define EAST_ASIAN "[\\u4E00-\\u9FA5\\u0800-\\u4E00\\uAC00-\\uD7FF]+"

#define WORDS(digits) CONTRACTION "|" LEAD "\\p{L}+|" digits "|" SYMBOLS LINE_BREAK "*|" SPACES
#define CASED_WORDS(upper, lower, ending) \
    LEAD upper "*" lower "+" ending "|" LEAD upper "+" lower "*" ending

#define TEKKEN_WORDS CASED_WORDS(UPPER, LOWER, "") "|" DIGIT "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define GPT4O_WORDS \
    CASED_WORDS(UPPER, LOWER, CONTRACTION "?") "|" THREE_DIGITS "|" SYMBOLS "[\\r\\n/]*|" SPACES
#define KIMI_WORDS                                           \
    "\\p{Han}+|" CASED_WORDS(NOT_HAN(UPPER), NOT_HAN(LOWER), \
                             CONTRACTION "?") "|" THREE_DIGITS "|" SYMBOLS LINE_BREAK "*|" SPACES
#define SEED_WORDS CONTRACTION "|" LEAD "\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|" SPACES
#define BLOOM_WORDS " ?[^(\\s|.,!?\\u2026\\u3002\\uFF0C\\u3001\\u0964\\u06D4\\u060C)]+"
#define DEEPSEEK_V3_WORDS                                    \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|" \
    "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+" LINE_BREAK "*|" SPACES
#define DEEPSEEK_PUNCTUATION \
    "\\s?[!-/:-~\\uFF01-\\uFF0F\\uFF1A-\\uFF5E\\u2018-\\u201F\\u3000-\\u3002]+"

/* Most of the letters that have a case. No Unicode property is quite this list. */
#define DEEPSEEK_LETTERS                                                                         \
    "A-Za-z\\u00B5\\u00C0-\\u00D6\\u00D8-\\u00F6\\u00F8-\\u01BA\\u01BC-\\u01BF\\u01C4-\\u0293"   \
    "\\u0295-\\u02AF\\u0370-\\u0373\\u0376\\u0377\\u037B-\\u037D\\u037F\\u0386\\u0388-\\u038A"   \
    "\\u038C\\u038E-\\u03A1\\u03A3-\\u03F5\\u03F7-\\u0481\\u048A-\\u052F\\u0531-\\u0556"         \
    "\\u10A0-\\u10C5\\u13A0-\\u13F5\\u13F8-\\u13FD\\u1C90-\\u1CBA\\u1CBD-\\u1CBF\\u1D00-\\u1D2B" \
    "\\u1D6B-\\u1D77\\u1D79-\\u1D9A\\u1E00-\\u1F15\\u1F18-\\u1F1D\\u1F20-\\u1F45\\u1F48-\\u1F4D" \
    "\\u1F50-\\u1F57\\u1F59\\u1F5B\\u1F5D\\u1F5F-\\u1F7D\\u1F80-\\u1FB4\\u1FB6-\\u1FBC\\u1FBE"   \
    "\\u1FC2-\\u1FC4\\u1FC6-\\u1FCC\\u1FD0-\\u1FD3\\u1FD6-\\u1FDB\\u1FE0-\\u1FEC\\u1FF2-\\u1FF4" \
    "\\u1FF6-\\u1FFC\\u2102\\u2107\\u210A-\\u2113\\u2115\\u2119-\\u211D\\u2124\\u2126\\u2128"    \
    "\\u212A-\\u212D\\u212F-\\u2134\\u2139\\u213C-\\u213F\\u2145-\\u2149\\u214E\\u2183\\u2184"   \
    "\\u2C00-\\u2C7B\\u2C7E-\\u2CE4\\u2CEB-\\u2CEE\\u2CF2\\u2CF3\\uA640-\\uA66D\\uA680-\\uA69B"  \
    "\\uA722-\\uA76F\\uA771-\\uA787\\uA78B-\\uA78E\\uAB70-\\uABBF\\uFB00-\\uFB06\\uFB13-\\uFB17" \
    "\\uFF21-\\uFF3A\\uFF41-\\uFF5A\\x{10400}-\\x{1044F}\\x{104B0}-\\x{104D3}"                   \
    "\\x{104D8}-\\x{104FB}\\x{10C80}-\\x{10CB2}\\x{10CC0}-\\x{10CF2}\\x{118A0}-\\x{118DF}"       \
    "\\x{1E900}-\\x{1E943}"

static const struct split_rule rules[] = {
    {{"gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "trillion", "granite-docling", "mellum",
      "a.x-4.0", "exaone4"},
     .splits = {GPT2_WORDS}},
    {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"},
     .splits = {DIGIT, GPT2_WORDS}},
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0"},
     .splits = {WORDS(THREE_DIGITS)},
     .ignore_merges = true,
     .adds_bos = true},
    {{"dbrx", "smaug-bpe"}, .splits = {WORDS(THREE_DIGITS)}},
    {{"qwen2", "deepseek-r1-qwen"}, .splits = {WORDS(DIGIT)}, .composes = true},
    {{"stablelm2", "megrez", "kormo", "hunyuan"}, .splits = {WORDS(DIGIT)}},
    {{"tekken", "pixtral"}, .splits = {TEKKEN_WORDS}, .ignore_merges = true, .adds_bos = true},
    {{"gpt-4o", "llama4", "kanana2"}, .splits = {GPT4O_WORDS}},
    {{"kimi-k2"}, .splits = {KIMI_WORDS}},
    {{"seed-coder"}, .splits = {SEED_WORDS}},
    {{"poro-chat", "bloom", "gpt3-finnish"}, .splits = {BLOOM_WORDS}},
    {{"viking"}, .splits = {BLOOM_WORDS, DIGIT}},
    {{"deepseek-llm"},
     .splits = {LINE_BREAK, "\\s?[" DEEPSEEK_LETTERS "]+", DEEPSEEK_PUNCTUATION, "\\s+$",
                EAST_ASIAN, "\\p{N}+"}},
    {{"deepseek-coder"}, .splits = {LINE_BREAK, "\\s?\\p{L}+", "\\s?\\p{P}+", EAST_ASIAN, DIGIT}},
    {{"deepseek-v3", "hunyuan-dense", "joyai-llm"},
     .splits = {THREE_DIGITS, "[\\u4E00-\\u9FA5\\u3040-\\u309F\\u30A0-\\u30FF]+",
                DEEPSEEK_V3_WORDS}},
    {{"falcon"}, .splits = {"[\\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9][0-9][0-9]"}},
    {{"default"}, .splits = {"[\\p{P}$+<=>^~|]+", GPT2_WORDS, "\\p{N}+", "[0-9][0-9][0-9]"}},
};

const struct split_rule *split_rule_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        for (const char *const *known = rules[i].names; *known != NULL; known++)
            if (strcasecmp(*known, name) == 0)
                return &rules[i];
    return NULL;
}

enum status split_rule_add_steps(const struct split_rule *rule, struct pipeline *pipeline,
                                 struct error *err)
{
    for (const char *const *split = rule->splits; *split != NULL; split++)
        TRY(pipeline_add(pipeline,
                         (struct step_spec){.kind = STEP_SPLIT,
                                            .pattern = span_of_string(*split),
                                            .is_regex = true},
                         err));
    return pipeline_add(pipeline, (struct step_spec){.kind = STEP_SPELL_BYTES}, err);
}

/* Reads one character of an expression, which may be written out or escaped. */
static uint32_t next_character(const char **text)
{
    const char *at = *text;
    char *end = NULL;
    uint32_t character = 0;
    if (at[0] == '\\' && (at[1] == 'r' || at[1] == 'n')) {
        *text += 2;
        return at[1] == 'r' ? '\r' : '\n';
    }
    if (at[0] == '\\' && at[1] == 'u' && strspn(at + 2, "0123456789ABCDEFabcdef") >= 4) {
        *text += strlen("\\u0000");
        return (uint32_t)strtoul((char[]){at[2], at[3], at[4], at[5], '\0'}, NULL, 16);
    }
    if (strncmp(at, "\\x{", 3) == 0) {
        character = (uint32_t)strtoul(at + 3, &end, 16);
        *text = end + (*end == '}');
        return character;
    }
    *text += utf8_decode(at, &character);
    return character;
}

static bool step_splits_by(const struct step *step, const char *expression)
{
    if (step->kind != STEP_SPLIT || step->behavior != SPLIT_ISOLATED)
        return false;
    const char *own = pattern_expression(step->pattern);
    while (own != NULL && *own != '\0' && *expression != '\0')
        if (next_character(&own) != next_character(&expression))
            return false;
    return own != NULL && *own == *expression;
}

static bool describes(const struct split_rule *rule, const struct pipeline *pipeline)
{
    size_t i = 0;
    for (; rule->splits[i] != NULL; i++)
        if (i == pipeline->step_count || !step_splits_by(&pipeline->steps[i], rule->splits[i]))
            return false;
    return i + 1 == pipeline->step_count && pipeline->steps[i].kind == STEP_SPELL_BYTES;
}

const struct split_rule *split_rule_of(const struct tokenizer *tokenizer)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (rules[i].ignore_merges == tokenizer->bpe.ignore_merges &&
            describes(&rules[i], &tokenizer->pre_tokenizer))
            return &rules[i];
    return NULL;
}
