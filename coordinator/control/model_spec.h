/* model_spec.h: a model as an operator asks for it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Only `model` is required: NULL, empty or 0 picks each other default. */
struct model_spec {
    const char *model;    /* A hub id with an optional "@REVISION", or a folder on this host. */
    const char *name;     /* Default: `model`, as given. */
    const char *quant;    /* A recipe's name. Default: the checkpoint's types. */
    const char *kv_type;  /* Default: "f16". */
    uint32_t max_context; /* Default: what the model and KV memory allow. */
    uint32_t replicas;    /* Default: as many as the workers allow. */
    const char *selector; /* Default: every worker. */
    uint32_t tp, pp;      /* Default: 1. */
    bool auto_layout;     /* `--tp auto`: placement chooses tp, and pp too unless that is given. */
    uint32_t ep;          /* Expert hosts. Default: 1, and each replica holds its own. */
    uint32_t expert_replicas; /* Default: 1. */
    bool expert_relay;        /* `--expert-dispatch relay`. */
};
