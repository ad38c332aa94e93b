/* bench_model.h: the weights that `shoal bench` times: a real model's, or generated ones. */
#pragma once

#include "cli/shared_options.h"
#include "model/weights.h"

/* Starts as {0}. */
struct bench_model {
    const struct model_weights *weights;
    const char *type;                /* Static: --quant, or else the layout of the first MLP. */
    struct model_weights *generated; /* Private, as is what follows. */
    struct model *loaded;
};

/* Generated weights are BF16 unless the options say otherwise. */
enum status bench_model_generate(const char *shape, const struct weight_options *options,
                                 struct bench_model *out, struct error *err);

/* name is a folder or a hub id. Returns with no background work left to disturb a timing. */
enum status bench_model_load(const char *name, const struct weight_options *options,
                             uint32_t thread_count, struct bench_model *out, struct error *err);

void bench_model_close(struct bench_model *model); /* After a failure too. */
