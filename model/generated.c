/* generated.c: fills real and tiny model shapes with random weights. */
#include "model/generated.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "base/pages.h"
#include "base/random.h"

/* Larger matrices repeat their first tiles, which costs as much to multiply and less to make. */
enum {
    DISTINCT_TILES = 17,
    REPEATED_EXPERT_WEIGHTS = 1 << 20 /* Experts' matrices this large repeat the first's tiles. */
};

struct shape {
    const char *name;
    uint32_t vocab_size, max_context, layer_count, hidden_size, mlp_size;
    uint32_t head_count, kv_head_count, head_dim, window;
    bool untied, qkv_bias, head_norm, gpt2;
    struct rope_description rope;
    uint32_t distinct_layers; /* Later layers overlap these in turn; 0 if none does. */
    struct gating gating;
    uint32_t expert_size, shared_size;
    uint32_t dense_layers; /* Those before the first with experts. */
    float embedding_scale;
    struct latent_description latent;
};

/* The tiny ones have awkward sizes on purpose. */
static const struct shape shapes[] = {
    {"tiny-llama", 300, 2048, 2, 64, 96, 4, 2, 16,
     .rope = {ROPE_LLAMA3, 5e5, 8, 256, .low_freq_factor = 1, .high_freq_factor = 4}},
    {"tiny-mistral", 256, 2048, 2, 48, 70, 3, 1, 40, .window = 75, .untied = true,
     .rope = {ROPE_PLAIN, .theta = 1e4}},
    {"tiny-qwen2", 277, 2048, 2, 56, 64, 7, 1, 8, .qkv_bias = true,
     .rope = {ROPE_YARN, 1e6, 4, 512, .beta_fast = 32, .beta_slow = 1, .attention_factor = 1.14}},
    {"tiny-qwen3", 320, 2048, 2, 32, 64, 2, 1, 64, .head_norm = true,
     .rope = {ROPE_PLAIN, .theta = 1e6}},
    {"tiny-gpt2", 261, 2048, 2, 36, 100, 3, 3, 12, .gpt2 = true},
    {"tiny-moe", 290, 2048, 2, 40, 72, 4, 2, 16, .head_norm = true,
     .rope = {ROPE_PLAIN, .theta = 1e6}, .embedding_scale = 3.5F, .expert_size = 72,
     .gating = {GATING_SOFTMAX, 7, 2, .normalise = true, .scale = 1}},
    {"tiny-moe-shared", 256, 2048, 3, 64, 96, 2, 1, 16, .untied = true,
     .rope = {ROPE_PLAIN, .theta = 1e4}, .dense_layers = 1, .expert_size = 40, .shared_size = 120,
     .gating = {GATING_SIGMOID, 36, 3, 4, 2, .normalise = true, .scale = 2.5F}},
    {"tiny-latent", 270, 2048, 2, 72, 96, 3, 1, 32, .untied = true,
     .rope = {ROPE_PLAIN, .theta = 1e4}, .dense_layers = 1, .expert_size = 32, .shared_size = 32,
     .gating = {GATING_SIGMOID, 8, 2, 4, 2, .normalise = true, .scale = 2.5F},
     .latent = {.kv_rank = 64, .query_rank = 32, .plain_dim = 32, .rope_dim = 16}},
    {"smollm2-135m", 49152, 8192, 30, 576, 1536, 9, 3, 64, .rope = {ROPE_PLAIN, .theta = 1e5}},
    {"llama-3.2-1b", 128256, 131072, 16, 2048, 8192, 32, 8, 64,
     .rope = {ROPE_LLAMA3, 5e5, 32, 8192, .low_freq_factor = 1, .high_freq_factor = 4}},
    /* Four layers outgrow any CPU's caches, and a GPU makes its own copy of all 32. */
    {"llama-3-8b", 128256, 8192, 32, 4096, 14336, 32, 8, 128, .untied = true,
     .rope = {ROPE_PLAIN, .theta = 5e5}, .distinct_layers = 4},
    {"llama-3-8b-slice", 4000, 8192, 2, 4096, 14336, 32, 8, 128, .untied = true,
     .rope = {ROPE_PLAIN, .theta = 5e5}},
    {"qwen3-30b-a3b-slice", 4000, 8192, 2, 2048, 768, 32, 4, 128, .untied = true, .head_norm = true,
     .rope = {ROPE_PLAIN, .theta = 1e6}, .expert_size = 768,
     .gating = {GATING_SOFTMAX, 128, 8, .normalise = true, .scale = 1}},
};

/* The tensors are laid out twice: without memory to learn their size, then with it. */
struct generated {
    struct model_weights weights;
    enum layout layout;
    enum layout precision; /* Values are rounded to this first. It is never the larger. */
    const struct quantisation *quant; /* Unless NULL, it sets those two for each matrix, */
    struct model_traits traits;
    uint32_t layer; /* as if of this layer. */
    uint64_t random;
    char *memory;
    size_t used_bytes;
    float *tile_rows;
    uint32_t spare_rows; /* After each matrix, for the layers that overlap it. */
};

const char *generated_shape_name(uint32_t index)
{
    return index < COUNT_OF(shapes) ? shapes[index].name : NULL;
}

static void *take(struct generated *model, size_t bytes)
{
    size_t offset = model->used_bytes;
    model->used_bytes += ROUND_UP(bytes, MATRIX_ALIGNMENT);
    return model->memory != NULL ? model->memory + offset : NULL;
}

static const float *make_vector(struct generated *model, uint32_t count, float center,
                                float amplitude)
{
    float *values = take(model, ROUND_UP(count, TILE_ROWS) * sizeof(float));
    for (uint32_t i = 0; values != NULL && i < count; i++)
        values[i] = center + amplitude * random_signed(&model->random);
    return values;
}

static void pack_tile(struct generated *model, uint32_t row_count, uint32_t columns, void *out)
{
    layout_pack_tile(model->precision, model->tile_rows, row_count, columns, out);
    if (model->precision == model->layout)
        return;
    const struct packed_matrix rounded = {model->precision, row_count, columns, out, 0, NULL};
    for (uint32_t row = 0; row < row_count; row++)
        layout_unpack_row(&rounded, row, model->tile_rows + (size_t)row * columns);
    layout_pack_tile(model->layout, model->tile_rows, row_count, columns, out);
}

static struct packed_matrix make_matrix(struct generated *model, enum matrix_role role,
                                        uint32_t rows, uint32_t columns)
{
    if (model->quant != NULL && !matrix_stays_float(role))
        model->layout = model->precision = quantisation_layout(
            model->quant, model->traits, (struct matrix_place){role, model->layer, 0}, columns);
    const size_t tile_bytes = layout_tile_bytes(model->layout, columns);
    const float amplitude = 2.0F / sqrtf((float)columns);
    const uint32_t made_rows = rows + model->spare_rows;
    char *data = take(model, layout_matrix_bytes(model->layout, made_rows, columns));
    for (uint32_t tile = 0; data != NULL && tile < DIV_UP(made_rows, TILE_ROWS); tile++) {
        char *out = data + tile * tile_bytes;
        uint32_t row_count = MIN_OF(made_rows - tile * TILE_ROWS, (uint32_t)TILE_ROWS);
        if (tile >= DISTINCT_TILES && row_count == TILE_ROWS) {
            memcpy(out, out - DISTINCT_TILES * tile_bytes, tile_bytes);
            continue;
        }
        for (size_t i = 0; i < (size_t)row_count * columns; i++)
            model->tile_rows[i] = amplitude * random_signed(&model->random);
        pack_tile(model, row_count, columns, out);
    }
    return (struct packed_matrix){model->layout, rows, columns, data, 0, NULL};
}

/* Integer layouts that were given parameters get a column order, as act-order checkpoints do. */
static struct packed_matrix make_ordered_matrix(struct generated *model, enum matrix_role role,
                                                uint32_t rows, uint32_t columns)
{
    struct packed_matrix matrix = make_matrix(model, role, rows, columns);
    const enum layout kind = layout_kind(model->precision);
    if (kind == model->precision || (kind != LAYOUT_INT4 && kind != LAYOUT_INT8))
        return matrix;
    uint32_t *order = take(model, columns * sizeof *order);
    for (uint32_t k = 0; order != NULL && k < columns; k++) {
        const uint32_t other = random_below(&model->random, k + 1);
        order[k] = order[other];
        order[other] = k;
    }
    matrix.column_order = order;
    return matrix;
}

/* For what is never quantised. */
static struct packed_matrix make_float_matrix(struct generated *model, enum matrix_role role,
                                              uint32_t rows, uint32_t columns)
{
    const enum layout layout = model->layout, precision = model->precision;
    if (precision != LAYOUT_F32 && precision != LAYOUT_BF16)
        model->layout = model->precision = LAYOUT_F16;
    const struct packed_matrix matrix = make_matrix(model, role, rows, columns);
    model->layout = layout;
    model->precision = precision;
    return matrix;
}

/* The tiles of `first` in another order, so that taking one expert for another still shows. */
static struct packed_matrix shuffle_matrix(struct generated *model, struct packed_matrix first)
{
    const size_t tile_bytes = layout_tile_bytes(first.layout, first.columns);
    const uint32_t tiles = first.rows / TILE_ROWS;
    char *data = take(model, tiles * tile_bytes);
    for (uint32_t tile = 0; data != NULL && first.data != NULL && tile < tiles; tile++)
        memcpy(data + tile * tile_bytes,
               (const char *)first.data + random_below(&model->random, tiles) * tile_bytes,
               tile_bytes);
    first.data = data;
    return first;
}

static struct linear_weights make_linear(struct generated *model, enum matrix_role role,
                                         uint32_t rows, uint32_t columns, bool bias)
{
    struct linear_weights linear = {make_ordered_matrix(model, role, rows, columns), NULL};
    linear.bias = bias ? make_vector(model, rows, 0.0F, 0.25F) : NULL;
    return linear;
}

static struct norm_weights make_norm(struct generated *model, uint32_t count, bool bias)
{
    struct norm_weights norm = {make_vector(model, count, 1.0F, 0.25F), NULL};
    norm.bias = bias ? make_vector(model, count, 0.0F, 0.25F) : NULL;
    return norm;
}

static struct moe_weights make_moe(struct generated *model, const struct shape *shape)
{
    const uint32_t hidden = shape->hidden_size, size = shape->expert_size;
    const uint32_t count = shape->gating.expert_count;
    struct moe_weights moe = {.router = make_float_matrix(model, ROLE_ROUTER, count, hidden)};
    if (shape->gating.kind == GATING_SIGMOID)
        moe.router_bias = make_vector(model, count, 0.0F, 0.05F);
    struct expert_weights *experts = take(model, count * sizeof *experts);
    for (int i = 0; i < EXPERT_MATRIX_COUNT; i++) {
        struct packed_matrix matrix = {0};
        for (uint32_t expert = 0; expert < count; expert++) {
            if (expert > 0 && hidden * size >= REPEATED_EXPERT_WEIGHTS)
                matrix = shuffle_matrix(model, experts != NULL ? experts->matrices[i] : matrix);
            else
                matrix = i == EXPERT_DOWN
                             ? make_ordered_matrix(model, ROLE_EXPERT_DOWN, hidden, size)
                             : make_ordered_matrix(model, ROLE_EXPERT_GATE + i, size, hidden);
            if (experts != NULL)
                experts[expert].matrices[i] = matrix;
        }
    }
    moe.experts = experts;
    return moe;
}

static void make_latent(struct generated *model, const struct shape *shape,
                        struct layer_weights *layer)
{
    const struct latent_description *sizes = &shape->latent;
    const uint32_t hidden = shape->hidden_size, heads = shape->head_count;
    const uint32_t query_inputs = sizes->query_rank > 0 ? sizes->query_rank : hidden;
    struct packed_matrix *matrices = layer->latent.matrices;
    if (sizes->query_rank > 0) {
        matrices[LATENT_QUERY_DOWN] =
            make_matrix(model, ROLE_QUERY_DOWN, sizes->query_rank, hidden);
        layer->latent.query_norm = make_norm(model, sizes->query_rank, false);
    }
    layer->linears[LINEAR_QUERY] =
        make_linear(model, ROLE_QUERY, heads * sizes->plain_dim, query_inputs, false);
    matrices[LATENT_QUERY_ROPE] =
        make_matrix(model, ROLE_QUERY, heads * sizes->rope_dim, query_inputs);
    matrices[LATENT_KV_DOWN] = make_matrix(model, ROLE_KV_DOWN, sizes->kv_rank, hidden);
    layer->latent.kv_norm = make_norm(model, sizes->kv_rank, false);
    matrices[LATENT_KEY_ROPE] = make_matrix(model, ROLE_KV_DOWN, sizes->rope_dim, hidden);
    matrices[LATENT_KEY_UP] =
        make_float_matrix(model, ROLE_KEY_UP, heads * sizes->kv_rank, sizes->plain_dim);
    matrices[LATENT_VALUE_UP] =
        make_float_matrix(model, ROLE_VALUE_UP, heads * shape->head_dim, sizes->kv_rank);
}

static void make_heads(struct generated *model, const struct shape *shape,
                       struct layer_weights *layer)
{
    const uint32_t hidden = shape->hidden_size;
    const uint32_t query = shape->head_count * shape->head_dim;
    const uint32_t kv = shape->kv_head_count * shape->head_dim;
    const bool qkv_bias = shape->qkv_bias || shape->gpt2;
    layer->linears[LINEAR_QUERY] = make_linear(model, ROLE_QUERY, query, hidden, qkv_bias);
    layer->linears[LINEAR_KEY] = make_linear(model, ROLE_KEY, kv, hidden, qkv_bias);
    layer->linears[LINEAR_VALUE] = make_linear(model, ROLE_VALUE, kv, hidden, qkv_bias);
    if (shape->head_norm) {
        layer->norms[NORM_QUERY] = make_norm(model, shape->head_dim, false);
        layer->norms[NORM_KEY] = make_norm(model, shape->head_dim, false);
    }
}

static void make_layer(struct generated *model, const struct shape *shape, uint32_t index)
{
    struct layer_weights *layer = &model->weights.layers[index];
    const uint32_t hidden = shape->hidden_size;
    const uint32_t mlp = model_layer_mlp_size(&model->weights.description, index);
    layer->norms[NORM_ATTENTION] = make_norm(model, hidden, shape->gpt2);
    (shape->latent.kv_rank > 0 ? make_latent : make_heads)(model, shape, layer);
    layer->linears[LINEAR_ATTENTION_OUT] = make_linear(
        model, ROLE_ATTENTION_OUT, hidden, shape->head_count * shape->head_dim, shape->gpt2);
    layer->norms[NORM_MLP] = make_norm(model, hidden, shape->gpt2);
    if (model->weights.description.moe.layers[index])
        layer->moe = make_moe(model, shape);
    if (mlp == 0)
        return;
    if (!shape->gpt2)
        layer->linears[LINEAR_GATE] = make_linear(model, ROLE_GATE, mlp, hidden, false);
    layer->linears[LINEAR_UP] = make_linear(model, ROLE_UP, mlp, hidden, shape->gpt2);
    layer->linears[LINEAR_DOWN] = make_linear(model, ROLE_DOWN, hidden, mlp, shape->gpt2);
}

/* Each matrix starts one tile further on, so that no backend takes it for the earlier one. */
static struct layer_weights overlap_layer(struct layer_weights layer)
{
    for (int i = 0; i < LAYER_LINEAR_COUNT; i++) {
        struct packed_matrix *matrix = &layer.linears[i].matrix;
        if (matrix->data != NULL)
            matrix->data =
                (const char *)matrix->data + layout_tile_bytes(matrix->layout, matrix->columns);
    }
    return layer;
}

static void make_tensors(struct generated *model, const struct shape *shape)
{
    struct model_weights *weights = &model->weights;
    model->used_bytes = 0;
    const uint32_t distinct =
        shape->distinct_layers > 0 ? shape->distinct_layers : shape->layer_count;
    model->spare_rows = (shape->layer_count - 1) / distinct * TILE_ROWS;
    for (uint32_t layer = 0; layer < distinct; layer++) {
        model->layer = layer * shape->layer_count / distinct;
        make_layer(model, shape, layer);
    }
    model->layer = 0;
    for (uint32_t layer = distinct; layer < shape->layer_count; layer++)
        weights->layers[layer] = overlap_layer(weights->layers[layer - distinct]);
    weights->final_norm = make_norm(model, shape->hidden_size, shape->gpt2);
    weights->output = make_matrix(model, ROLE_OUTPUT, shape->vocab_size, shape->hidden_size);
    weights->token_embedding =
        shape->untied ? make_matrix(model, ROLE_EMBEDDING, shape->vocab_size, shape->hidden_size)
                      : weights->output;
    if (shape->gpt2)
        weights->position_embedding =
            make_matrix(model, ROLE_POSITIONS, shape->max_context, shape->hidden_size);
}

static void describe(const struct shape *shape, struct model_description *out)
{
    *out = (struct model_description){
        .vocab_size = shape->vocab_size,
        .max_context = shape->max_context,
        .layer_count = shape->layer_count,
        .hidden_size = shape->hidden_size,
        .mlp_size = shape->mlp_size,
        .head_count = shape->head_count,
        .kv_head_count = shape->kv_head_count,
        .head_dim = shape->head_dim,
        .norm = shape->gpt2 ? NORM_LAYER : NORM_RMS,
        .norm_epsilon = 1e-5F,
        .activation = shape->gpt2 ? ACTIVATION_GELU_TANH : ACTIVATION_SILU,
        .rope = shape->rope,
        .embedding_scale = shape->embedding_scale,
        .moe = {.gating = shape->gating, shape->expert_size, shape->shared_size},
        .latent = shape->latent,
    };
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        out->attention_scales[layer] = 1.0F / sqrtf((float)shape->head_dim);
        out->windows[layer] = shape->window;
        out->moe.layers[layer] = shape->expert_size > 0 && layer >= shape->dense_layers;
    }
}

static enum status create(const char *name, enum layout precision, enum layout layout,
                          const struct quantisation *quant, uint64_t seed,
                          struct model_weights **out, struct error *err)
{
    const struct shape *shape = shapes;
    while (strcmp(shape->name, name) != 0)
        if (++shape == shapes + COUNT_OF(shapes))
            return error_set(err, STATUS_INVALID,
                             "there is no shape '%s'; try smollm2-135m or llama-3.2-1b", name);
    struct generated *model = calloc(1, sizeof *model);
    if (model == NULL)
        return error_no_memory(err);
    model->layout = layout;
    model->precision = precision;
    model->quant = quant;
    model->traits = (struct model_traits){&model->weights.description, !shape->untied, shape->gpt2,
                                          shape->gpt2};
    model->random = seed;
    describe(shape, &model->weights.description);
    make_tensors(model, shape);
    model->memory = pages_allocate(model->used_bytes);
    const uint32_t widest =
        MAX_OF(MAX_OF(shape->mlp_size, shape->shared_size), shape->head_count * shape->head_dim);
    model->tile_rows = calloc(MAX_OF(widest, shape->hidden_size), TILE_ROWS * sizeof(float));
    if (model->memory == NULL || model->tile_rows == NULL) {
        generated_destroy(&model->weights);
        return error_no_memory(err);
    }
    make_tensors(model, shape);
    *out = &model->weights;
    return STATUS_OK;
}

enum status generated_create(const char *name, enum layout layout, uint64_t seed,
                             struct model_weights **out, struct error *err)
{
    return create(name, layout, layout, NULL, seed, out, err);
}

enum status generated_create_by_recipe(const char *name, enum recipe recipe, uint64_t seed,
                                       struct model_weights **out, struct error *err)
{
    const enum layout layout = recipe_main_layout(recipe);
    return create(name, layout, layout, &(struct quantisation){.recipe = recipe}, seed, out, err);
}

enum status generated_create_widened(const char *name, enum layout layout, uint64_t seed,
                                     struct model_weights **out, struct error *err)
{
    return create(name, layout, layout_is_integer(layout) ? LAYOUT_F16 : layout, NULL, seed, out,
                  err);
}

void generated_destroy(struct model_weights *weights)
{
    if (weights == NULL)
        return;
    struct generated *model = CONTAINER_OF(weights, struct generated, weights);
    pages_free(model->memory, model->used_bytes);
    free(model->tile_rows);
    free(model);
}
