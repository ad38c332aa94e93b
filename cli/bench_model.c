/* bench_model.c: opens weights for timing. The bare build can only generate them. */
#include "cli/bench_model.h"

#include "model/generated.h"

#if SHOAL_CLUSTER
#include "model/load/model.h"
#include "net/hub.h"
#endif

enum {
    WEIGHT_SEED = 1
};

static void set_weights(struct bench_model *model, const struct model_weights *weights,
                        const struct weight_options *options)
{
    const struct layer_weights *first = &weights->layers[0];
    const struct packed_matrix *up = first->moe.experts != NULL
                                         ? &first->moe.experts->matrices[EXPERT_UP]
                                         : &first->linears[LINEAR_UP].matrix;
    model->weights = weights;
    model->type = options->quantise ? recipe_names[options->recipe] : layout_name(up->layout);
}

enum status bench_model_generate(const char *shape, const struct weight_options *options,
                                 struct bench_model *out, struct error *err)
{
    const enum recipe recipe = options->quantise ? (enum recipe)options->recipe : RECIPE_BF16;
    TRY(generated_create_by_recipe(shape, recipe, WEIGHT_SEED, &out->generated, err));
    out->generated->description.kv_type = (enum kv_type)options->kv_type;
    set_weights(out, out->generated, options);
    return STATUS_OK;
}

enum status bench_model_load(const char *name, const struct weight_options *options,
                             uint32_t thread_count, struct bench_model *out, struct error *err)
{
#if SHOAL_CLUSTER
    struct path folder;
    TRY(hub_resolve(&(struct hub_request){.model = name, .files = HUB_FILES_ALL}, &folder, err));
    const struct model_options model_options = {
        .quantise = options->quantise,
        .quant.recipe = (enum recipe)options->recipe,
        .cache_dir = options->cache_dir,
        .cache_limit_bytes = options->cache_limit_bytes,
        .thread_count = thread_count,
        .kv_type = (enum kv_type)options->kv_type,
    };
    TRY(model_open(folder.text, &model_options, &out->loaded, err));
    set_weights(out, &out->loaded->weights, options);
    return model_verify(out->loaded, err);
#else
    (void)options, (void)thread_count, (void)out;
    return error_set(err, STATUS_UNSUPPORTED,
                     "a build with SHOAL_CLUSTER=OFF cannot read '%s'; use --shape", name);
#endif
}

void bench_model_close(struct bench_model *model)
{
    generated_destroy(model->generated);
#if SHOAL_CLUSTER
    model_close(model->loaded);
#endif
}
