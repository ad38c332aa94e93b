/* served_model_options.h: how a model is to be served: the options that `serve`, `model add` and
 * `coordinator --model` share. */
#pragma once

#include "cli/layout_options.h"
#include "cli/pool_options.h"
#include "cli/shared_options.h"
#include "coordinator/control/model_spec.h"
#include "net/records.h"

extern const char *const expert_dispatch_choices[];

/* Starts as {0}. */
struct served_model_options {
    const char *model; /* The command's own row sets it. */
    const char *name;
    bool quantise; /* Whether --quant was given. */
    int recipe;    /* An enum recipe. */
    int kv_type;   /* An enum kv_type. */
    uint32_t max_context;
    uint32_t replicas;
    struct layout_options parallel;
    struct pool_options pool;
    int relay; /* An index into expert_dispatch_choices. */
    const char *selector;
};

/* clang-format off */
#define SERVED_MODEL_OPTIONS(options) \
    {"name", "NAME", "what clients call the model (default: MODEL)", .text = &(options)->name}, \
    QUANT_OPTION(options), \
    KV_TYPE_OPTION(options), \
    {"max-context", "N", "tokens in one request (default: what the model and KV memory allow)", \
     .integer = &(options)->max_context, .min = 2}, \
    {"replicas", "N", "copies of the model (default: as many as the workers allow)", \
     .integer = &(options)->replicas, .min = 1, .max = CLUSTER_MAX_WORKERS}, \
    LAYOUT_OPTIONS(&(options)->parallel), \
    POOL_OPTIONS(&(options)->pool, "each replica has its own"), \
    {"expert-dispatch", .help = "how tokens reach those workers: relay goes through a " \
     "coordinator", .choice = &(options)->relay, .choices = expert_dispatch_choices}, \
    {"selector", "TERMS", "use only workers whose labels match, such as zone=a,disk!=hdd", \
     .text = &(options)->selector, .commas = true}
/* clang-format on */

/* Call it straight after parsing. It fills in the name, and a NULL selector becomes empty. */
enum status served_model_options_resolve(struct invocation *call,
                                         struct served_model_options *options, struct error *err);

/* "q8_0" and the like; empty to keep the checkpoint's types. */
const char *served_model_quant(const struct served_model_options *options);

struct model_spec served_model_spec(const struct served_model_options *options); /* It borrows. */
