/* names.c: see names.h. */
#include "model/load/gguf/names.h"

#include <assert.h>
#include <stdio.h>
#include <strings.h>

#include "base/macros.h"

static const struct gguf_architecture architectures[] = {
    {"llama", &family_llama, true},
    {"llama", &family_mistral, true},
    {"llama", &family_mixtral, true},
    {"qwen2", &family_qwen2, false},
    {"qwen3", &family_qwen3, false},
    {"qwen3moe", &family_qwen3_moe, false},
    {"granitemoe", &family_granite_moe, true},
    {"deepseek2", &family_deepseek_v3, false},
    {"gpt2", &family_gpt2, false},
};

#define COMMON_NAMES                                                                             \
    .prefix = "", .layers = "blk", .token_embedding = "token_embd", .final_norm = "output_norm", \
    .output = "output", .norms = {"attn_norm", "attn_q_norm", "attn_k_norm", "ffn_norm"}

static const struct tensor_names gated_names = {
    COMMON_NAMES,
    .linears = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"},
    .optional_qkv = "attn_qkv",
    /* The first is read with the config. The others repeat attn_kv_b, in files that have it too. */
    .spare_endings = {GGUF_ROPE_DIVISORS, "attn_k_b.weight", "attn_v_b.weight"},
};

static const struct tensor_names gpt2_names = {
    COMMON_NAMES,
    .position_embedding = "position_embd",
    .linears = {"attn_qkv", "attn_qkv", "attn_qkv", "attn_output", NULL, "ffn_up", "ffn_down"},
    .fused_qkv = true,
};

#define EXPERT_NAMES                                                                           \
    .blocks = {""}, .routers = {"ffn_gate_inp"}, .single = {"ffn_gate", "ffn_up", "ffn_down"}, \
    .fused = {"ffn_gate_up_exps.weight", "ffn_down_exps.weight"}, .stacked_ending = "_exps",   \
    .shared = "_shexp"

static const struct expert_names expert_names = {EXPERT_NAMES};
static const struct expert_names biased_expert_names = {
    EXPERT_NAMES,
    .router_bias = "exp_probs_b.bias",
};

static const struct latent_names latent_names = {
    .query_down = "attn_q_a",
    .query_norm = "attn_q_a_norm",
    .query_up = "attn_q_b",
    .kv_down = "attn_kv_a_mqa",
    .kv_norm = "attn_kv_a_norm",
    .kv_up = "attn_kv_b",
    .key_up = "attn_k_b",
    .value_up = "attn_v_b",
};

enum status gguf_architecture_find(const char *name, const struct gguf_architecture **out,
                                   struct error *err)
{
    char known[ERROR_MESSAGE_BYTES / 2] = "";
    size_t used = 0;
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        if (strcasecmp(name, architectures[i].name) == 0) {
            *out = &architectures[i];
            return STATUS_OK;
        }
        if (i == 0 || strcasecmp(architectures[i].name, architectures[i - 1].name) != 0)
            used += (size_t)snprintf(known + used, sizeof known - used, "%s%s", i > 0 ? ", " : "",
                                     architectures[i].name);
    }
    return error_set(err, STATUS_UNSUPPORTED,
                     "the architecture \"%.80s\" is not supported; these are: %s", name, known);
}

const struct gguf_architecture *gguf_architecture_of(const struct family *family)
{
    size_t i = 0;
    while (strcasecmp(architectures[i].family->model_type, family->model_type) != 0) {
        i++;
        assert(i < COUNT_OF(architectures));
    }
    return &architectures[i];
}

struct family gguf_family(const struct family *family)
{
    struct family renamed = *family;
    renamed.names = family->names->linears[LINEAR_GATE] != NULL ? &gated_names : &gpt2_names;
    if (family->expert_names != NULL)
        renamed.expert_names =
            family->expert_names->router_bias != NULL ? &biased_expert_names : &expert_names;
    if (family->latent_names != NULL)
        renamed.latent_names = &latent_names;
    return renamed;
}

static const char *stem_of(const struct tensor_names *names, const struct model_description *model,
                           enum matrix_role role)
{
    const char *const stems[MATRIX_ROLE_COUNT] = {
        [ROLE_QUERY] = model->latent.query_rank != 0 ? latent_names.query_up : NULL,
        [ROLE_EXPERT_GATE] = expert_names.single[EXPERT_GATE],
        [ROLE_EXPERT_UP] = expert_names.single[EXPERT_UP],
        [ROLE_EXPERT_DOWN] = expert_names.single[EXPERT_DOWN],
        [ROLE_ROUTER] = expert_names.routers[0],
        [ROLE_QUERY_DOWN] = latent_names.query_down,
        [ROLE_KV_DOWN] = latent_names.kv_down,
        [ROLE_KEY_UP] = latent_names.key_up,
        [ROLE_VALUE_UP] = latent_names.value_up,
        [ROLE_EMBEDDING] = names->token_embedding,
        [ROLE_POSITIONS] = gpt2_names.position_embedding,
        [ROLE_OUTPUT] = names->output,
    };
    if (stems[role] != NULL)
        return stems[role];
    return role == ROLE_GATE ? gated_names.linears[role] : names->linears[role];
}

struct gguf_tensor_name gguf_matrix_name(const struct family *family,
                                         const struct model_description *model,
                                         enum matrix_role role, uint32_t layer)
{
    const struct tensor_names *names = gguf_family(family).names;
    const char *stem = stem_of(names, model, role);
    const char *ending = "";
    if (role >= ROLE_EXPERT_GATE && role <= ROLE_EXPERT_DOWN)
        ending = expert_names.stacked_ending;
    else if (role >= ROLE_GATE && role <= ROLE_DOWN && model->moe.layers[layer])
        ending = expert_names.shared;
    struct gguf_tensor_name name;
    if (role >= ROLE_EMBEDDING)
        snprintf(name.text, sizeof name.text, "%s.weight", stem);
    else
        snprintf(name.text, sizeof name.text, "%s.%u.%s%s.weight", names->layers, layer, stem,
                 ending);
    return name;
}
