/* test_quantised_models.c: the checkpoints that tests/reference/make_quantised_models.py had each
 * format's own package write. */
#include <fcntl.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json.h"
#include "base/macros.h"
#include "base/sha256.h"
#include "folders.h"
#include "model/load/cache_sweep.h"
#include "model/load/config_shape.h"
#include "model/load/pack.h"
#include "model/load/quantised/forecast.h"
#include "model/load/quantised/quantised.h"
#include "model/thread_group.h"
#include "packed_values.h"
#include "reference_logits.h"

/* As in test_reference_logits.c: for the F16 KV cache alone, and with 8-bit activations. */
#define MAX_ERROR 0.01
#define MAX_RELATIVE_RMS 0.04
#define MAX_GROWTH 1.1

static const struct sample {
    const char *name;
    enum layout kind; /* Of the last layer's up matrices, as are the next two. */
    uint32_t group_columns;
    bool is_reordered;
} samples[] = {
    {"quantised/gptq", LAYOUT_INT4, 128, false},
    {"quantised/gptq-act-order", LAYOUT_INT4, 32, true},
    {"quantised/gptq-v2-8bit", LAYOUT_INT8, 256, false},
    {"quantised/autogptq", LAYOUT_INT4, 64, false},
    {"quantised/autogptq-mixtral", LAYOUT_INT4, 32, true},
    {"quantised/awq", LAYOUT_INT4, 64, false},
    {"quantised/awq-deepseek", LAYOUT_INT4, 32, false},
    {"quantised/awq-group-24", LAYOUT_F32, 32, false},
    {"quantised/ct-w4a16-w8a16", LAYOUT_INT4, 16, false},
    {"quantised/ct-act-order", LAYOUT_INT4, 32, true},
    {"quantised/ct-experts-only", LAYOUT_INT4, 32, false},
    {"quantised/ct-w8a8", LAYOUT_INT8, 256, false},
    {"quantised/ct-fp8-tensor", LAYOUT_FP8, 256, false},
    {"quantised/ct-fp8-channel-block", LAYOUT_FP8, 64, false},
    {"quantised/bnb-int8", LAYOUT_INT8, 256, false},
    {"quantised/bnb-nf4-nested", LAYOUT_NF4, 64, false},
    {"quantised/bnb-fp4", LAYOUT_FP4, 64, false},
};
static struct error err;

static struct model *open_sample(const char *name)
{
    return open_model(tiny_model(name).text, (struct model_options){0});
}

static void check_digest(const char *name, struct sha256 *hash)
{
    struct path path = tiny_model(name);
    json_t *reference = NULL;
    uint8_t digest[SHA256_BYTES];
    char hex[SHA256_HEX_BYTES];
    sha256_final(hash, digest);
    hex_encode(digest, sizeof digest, hex);
    assert_ok(path_join(&path, path.text, "reference.json", &err), err);
    assert_ok(json_read_file(path.text, MIB, &reference, &err), err);
    ck_assert_msg(strcmp(hex, json_string_value(json_member(reference, "weights_sha256"))) == 0,
                  "the weights of %s are not those that its own package gives", name);
    json_decref(reference);
}

START_TEST(weights_are_their_own_packages_and_packs_hardly_grow)
{
    const char *name = samples[_i].name;
    struct model_config config;
    struct checkpoint *checkpoint = NULL;
    struct sha256 hash;
    uint64_t stored_bytes = 0, packed_bytes = 0; /* Of the quantised matrices. */
    assert_ok(model_config_read(tiny_model(name).text, &config, &err), err);
    assert_ok(checkpoint_open(tiny_model(name).text, &checkpoint, &err), err);
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        stored_bytes += checkpoint->tensors[i].size_bytes;
    assert_ok(quantised_join(checkpoint, &config, &err), err);
    sha256_init(&hash);
    for (size_t i = 0, count = 0; i < checkpoint->tensor_count; i++) {
        const struct stored_tensor *tensor = &checkpoint->tensors[i];
        if (tensor->details == NULL) {
            stored_bytes -= tensor->size_bytes;
            continue;
        }
        float *values = read_whole_tensor(tensor, &count);
        sha256_update(&hash, values, count * sizeof *values);
        if (samples[_i].kind != LAYOUT_F32)
            packed_bytes += check_packed_values(tensor, values);
        free(values);
    }
    check_digest(name, &hash);
    if (packed_bytes != 0)
        printf("%-31s packs take %.3f of the file's bytes\n", name,
               (double)packed_bytes / (double)stored_bytes);
    ck_assert_double_le((double)packed_bytes, MAX_GROWTH * (double)stored_bytes);
    checkpoint_close(checkpoint);
}
END_TEST

static struct difference measure(const char *name, const char *label, const struct model *model)
{
    struct backend *backend = NULL;
    assert_ok(backend_create_cpu(isa_best(), 1, &backend, &err), err);
    const struct difference difference =
        compare_with_reference(backend, name, label, &model->weights);
    backend_destroy(backend);
    return difference;
}

START_TEST(logits_are_those_of_the_dequantised_weights)
{
    const struct sample *sample = &samples[_i];
    struct model *model = open_sample(sample->name);
    const struct layer_weights *layer =
        &model->weights.layers[model->config.description.layer_count - 1];
    const struct packed_matrix *up = layer->moe.experts != NULL
                                         ? &layer->moe.experts[1].matrices[EXPERT_UP]
                                         : &layer->linears[LINEAR_UP].matrix;
    ck_assert_int_eq(layout_kind(up->layout), sample->kind);
    ck_assert_uint_eq(layout_group_columns(up->layout), sample->group_columns);
    ck_assert(sample->is_reordered == (up->column_order != NULL));
    ck_assert_double_le(measure(sample->name, "as stored", model).relative_rms, MAX_RELATIVE_RMS);
    model_close(model);

    model = open_model(tiny_model(sample->name).text,
                       (struct model_options){.quantise = true, .quant.recipe = RECIPE_F32});
    ck_assert_double_le(measure(sample->name, "f32", model).max, MAX_ERROR);
    model_close(model);
}
END_TEST

static uint64_t digest_at(const char *name, const struct model *whole, uint32_t tp)
{
    static const struct self_check_script script = {
        {9, 3}, .chunk_tokens = 8, .decoded_tokens = 1, .together = true};
    struct thread_group_plan plan =
        thread_group_plan(&whole->weights, (struct group_layout){tp, 1}, 0);
    struct model *parts[THREAD_GROUP_MAX_RANKS];
    for (uint32_t rank = 0; rank < tp; rank++) {
        parts[rank] =
            open_model(tiny_model(name).text, (struct model_options){.share = &plan.shares[rank]});
        plan.weights[rank] = &parts[rank]->weights;
    }
    const uint64_t digest = thread_group_run(&plan, &script).digest;
    for (uint32_t rank = 0; rank < tp; rank++)
        model_close(parts[rank]);
    return digest;
}

START_TEST(ranks_that_pack_their_own_shares_give_the_same_bits)
{
    struct model *whole = open_sample(samples[_i].name);
    const uint64_t alone = digest_at(samples[_i].name, whole, 1);
    ck_assert_uint_eq(digest_at(samples[_i].name, whole, 2), alone);
    ck_assert_uint_eq(digest_at(samples[_i].name, whole, 3), alone);
    model_close(whole);
}
END_TEST

static double forecast_over_pack(const struct model *model)
{
    struct model_shape shape;
    assert_ok(model_config_shape(&model->config, "", &shape, &err), err);
    const struct model_share whole = model_shape_whole(&shape);
    return (double)model_shape_weight_bytes(&shape, &whole) / (double)model->packed_bytes;
}

/* A config cannot tell of blocks that cross rows, nor of columns that stayed in order. */
START_TEST(the_config_alone_gives_the_size_of_the_pack)
{
    struct model *model = open_sample(samples[_i].name);
    const bool is_certain = !samples[_i].is_reordered && samples[_i].kind != LAYOUT_FP4;
    const double ratio = forecast_over_pack(model);
    ck_assert_msg(fabs(ratio - 1) <= (is_certain ? 0 : 0.03), "%s: %g", samples[_i].name, ratio);
    model_close(model);
}
END_TEST

START_TEST(tensors_correct_what_the_config_cannot_tell)
{
    struct model *model = open_sample("quantised/bnb-fp4");
    struct checkpoint *checkpoint = NULL;
    ck_assert_double_lt(forecast_over_pack(model), 1);
    assert_ok(checkpoint_open(tiny_model("quantised/bnb-fp4").text, &checkpoint, &err), err);
    assert_ok(quantised_join(checkpoint, &model->config, &err), err);
    assert_ok(quant_forecast_correct(checkpoint, &model->config, &err), err);
    ck_assert_double_eq(forecast_over_pack(model), 1);
    checkpoint_close(checkpoint);
    model_close(model);
}
END_TEST

static const char *const told_by_headers[] = {"quantised/awq", "quantised/ct-w8a8",
                                              "deepseek-v3-fp8"};

START_TEST(joining_reads_no_values_where_headers_suffice)
{
    struct model_config config;
    struct checkpoint *checkpoint = NULL;
    copy_tiny_model(told_by_headers[_i], "model");
    assert_ok(model_config_read("model", &config, &err), err);
    assert_ok(checkpoint_open("model", &checkpoint, &err), err);
    ck_assert_int_eq(truncate("model/model.safetensors", 0), 0);
    assert_ok(quantised_join(checkpoint, &config, &err), err);
    const struct stored_tensor *up =
        checkpoint_find(checkpoint, "model.layers.0.mlp.up_proj.weight");
    float value = 0;
    ck_assert_int_eq(up->read(up, 0, 1, &value, &err), STATUS_CORRUPT);
    checkpoint_close(checkpoint);
}
END_TEST

/* Each replaces a text throughout one file, by another of the same length. */
static const struct file_fault {
    const char *name, *label, *file, *before, *after;
} file_faults[] = {
    {"quantised/gptq-act-order", "zeros as version 2", "config.json", "_format\": \"gptq\",\n   ",
     "_format\": \"gptq_v2\",\n"},
    {"quantised/bnb-nf4-nested", "another nested offset", "model.safetensors",
     "\"nested_offset\": 0.", "\"nested_offset\":-0."},
    {"quantised/ct-fp8-channel-block", "blocks of 17 rows", "config.json", " 16,", " 17,"},
};

static void copy_with_fault(const struct file_fault *fault)
{
    struct path path;
    struct bytes file;
    const size_t length = strlen(fault->before);
    ck_assert_uint_eq(strlen(fault->after), length);
    copy_tiny_model(fault->name, "model");
    assert_ok(path_join(&path, "model", fault->file, &err), err);
    assert_ok(file_read(path.text, MIB, &file, &err), err);
    for (size_t at = 0; at + length <= file.size; at++)
        if (memcmp(file.data + at, fault->before, length) == 0)
            memcpy(file.data + at, fault->after, length);
    assert_ok(file_write_atomic(path.text, file.data, file.size, &err), err);
    bytes_free(&file);
}

START_TEST(symmetric_zeros_under_the_wrong_version_are_refused)
{
    struct file_fault fault = file_faults[0];
    fault.name = "quantised/gptq";
    copy_with_fault(&fault);
    struct model *model = NULL;
    assert_fails(model_open("model", &(struct model_options){.cache_dir = "cache"}, &model, &err),
                 STATUS_INVALID, err, "set \"checkpoint_format\" to \"gptq\"");
}
END_TEST

START_TEST(a_pack_with_a_damaged_column_order_is_rebuilt_before_it_is_used)
{
    copy_tiny_model("quantised/gptq-act-order", "model");
    const struct model_options options = {.cache_dir = "cache"};
    struct model *model = NULL;
    assert_ok(model_open("model", &options, &model, &err), err);
    const uint32_t *order = model->weights.layers[1].linears[LINEAR_DOWN].matrix.column_order;
    const uint32_t right = order[0], wrong = right | 1U << 30;
    const off_t offset = (const uint8_t *)order - pack_data(model->pack);
    model_close(model);
    glob_t packs;
    ck_assert_int_eq(glob("cache/" CACHE_PACKS_FOLDER "/*" CACHE_PACK_ENDING, 0, NULL, &packs), 0);
    ck_assert_int_eq(chmod(packs.gl_pathv[0], 0600), 0);
    const int fd = open(packs.gl_pathv[0], O_WRONLY);
    globfree(&packs);
    ck_assert_int_eq(pwrite(fd, &wrong, sizeof wrong, offset), sizeof wrong);
    close(fd);
    assert_ok(model_open("model", &options, &model, &err), err);
    ck_assert_uint_eq(model->weights.layers[1].linears[LINEAR_DOWN].matrix.column_order[0], right);
    model_close(model);
}
END_TEST

START_TEST(the_tolerance_rejects_a_fault_in_a_file)
{
    const struct file_fault *fault = &file_faults[_i];
    copy_with_fault(fault);
    struct model *model = open_model("model", (struct model_options){0});
    ck_assert_double_gt(measure(fault->name, fault->label, model).relative_rms, MAX_RELATIVE_RMS);
    model_close(model);
}
END_TEST

static void drop_column_order(struct model *model)
{
    model->weights.layers[1].linears[LINEAR_DOWN].matrix.column_order = NULL;
}

static void share_one_experts_order(struct model *model)
{
    model->experts[1].matrices[EXPERT_DOWN].column_order =
        model->experts[0].matrices[EXPERT_DOWN].column_order;
}

static void swap_codebook(struct model *model)
{
    model->weights.layers[0].linears[LINEAR_UP].matrix.layout =
        layout_with(LAYOUT_NF4, (struct layout_parameters){64, LAYOUT_F32, false});
}

static void misread_scales(struct model *model)
{
    model->weights.layers[0].linears[LINEAR_UP].matrix.layout =
        layout_with(LAYOUT_INT4, (struct layout_parameters){64, LAYOUT_BF16, true});
}

static const struct pack_fault {
    const char *name, *label;
    void (*plant)(struct model *model);
} pack_faults[] = {
    {"quantised/gptq-act-order", "one order dropped", drop_column_order},
    {"quantised/ct-act-order", "one order dropped", drop_column_order},
    {"quantised/autogptq-mixtral", "another's order", share_one_experts_order},
    {"quantised/bnb-fp4", "one matrix as NF4", swap_codebook},
    {"quantised/awq", "F16 scales as BF16", misread_scales},
};

START_TEST(the_tolerance_rejects_a_fault_in_a_pack)
{
    const struct pack_fault *fault = &pack_faults[_i];
    struct model *model = open_sample(fault->name);
    fault->plant(model);
    ck_assert_double_gt(measure(fault->name, fault->label, model).relative_rms, MAX_RELATIVE_RMS);
    model_close(model);
}
END_TEST

SUITE(quantised_models)
{
    use_scratch_folder(tests);
    tcase_add_loop_test(tests, weights_are_their_own_packages_and_packs_hardly_grow, 0,
                        COUNT_OF(samples));
    tcase_add_loop_test(tests, logits_are_those_of_the_dequantised_weights, 0, COUNT_OF(samples));
    tcase_add_loop_test(tests, ranks_that_pack_their_own_shares_give_the_same_bits, 0,
                        COUNT_OF(samples));
    tcase_add_loop_test(tests, the_config_alone_gives_the_size_of_the_pack, 0, COUNT_OF(samples));
    tcase_add_test(tests, tensors_correct_what_the_config_cannot_tell);
    tcase_add_loop_test(tests, joining_reads_no_values_where_headers_suffice, 0,
                        COUNT_OF(told_by_headers));
    tcase_add_test(tests, symmetric_zeros_under_the_wrong_version_are_refused);
    tcase_add_test(tests, a_pack_with_a_damaged_column_order_is_rebuilt_before_it_is_used);
    tcase_add_loop_test(tests, the_tolerance_rejects_a_fault_in_a_file, 0, COUNT_OF(file_faults));
    tcase_add_loop_test(tests, the_tolerance_rejects_a_fault_in_a_pack, 0, COUNT_OF(pack_faults));
}
