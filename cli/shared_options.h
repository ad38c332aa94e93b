/* shared_options.h: options that several commands take. The macros are rows for their tables.
 * Those that need a cluster are in served_model_options.h and daemon_options.h. */
#pragma once

#include "base/thread_pool.h"
#include "cli/options.h"
#include "kernels/backend.h"
#include "model/quantise/recipe.h"

extern const char *const isa_choices[]; /* In the order of enum isa. */

/* Starts as {0}. */
struct device_options {
    const char *device;
    int isa;          /* An enum isa. */
    uint32_t threads; /* 0 until the user or device_options_resolve() chooses. */
    bool takes_all;   /* Set by a command that can use every GPU. */
    bool auto_is_all; /* Likewise, if it has several workers for them in any case. */
    /* From device_options_resolve(): the GPUs to use, or none for the CPU. */
    uint32_t gpus[MAX_GPUS];
    uint32_t gpu_count;
    bool all; /* Whether they were asked for as cuda:all. */
};

/* Starts as {0}. */
struct weight_options {
    bool quantise; /* Whether --quant was given. */
    int recipe;    /* An enum recipe. */
    int kv_type;   /* An enum kv_type. */
    const char *cache_dir;
    uint64_t cache_limit_bytes;
};

/* clang-format off */
#define MODEL_ARGUMENT(model) \
    {"MODEL", .help = "a folder, a GGUF file, or a Hugging Face id: OWNER/NAME[:TAG][@REVISION]", .text = (model)}

#define THREADS_OPTION(options) \
    {"threads", "N", "compute threads (default: the physical cores that this process may use)", \
     .integer = &(options)->threads, .min = 1, .max = THREAD_POOL_MAX_THREADS}

#define DEVICE_OPTIONS(options) \
    THREADS_OPTION(options), \
    {"isa", .help = "the CPU kernels to use; all give the same bits", \
     .choice = &(options)->isa, .choices = isa_choices}, \
    {"device", "DEVICE", "auto (the default: a GPU if there is one), cpu, cuda:N or cuda:all", \
     .text = &(options)->device}

#define QUANT_OPTION(options) \
    {"quant", .help = "convert the weights to this type at load", .choice = &(options)->recipe, \
     .choices = recipe_names, .given = &(options)->quantise}

#define KV_TYPE_OPTION(options) \
    {"kv-type", .help = "how keys and values are stored", .choice = &(options)->kv_type, \
     .choices = kv_type_names}

#define CACHE_OPTIONS(options) \
    {"cache-dir", "DIR", "where packed weights are kept (default ~/.cache/shoal)", \
     .text = &(options)->cache_dir}, \
    {"cache-limit", "SIZE", "room for packed weights (default: a quarter of the file system)", \
     .size = &(options)->cache_limit_bytes, .min = 1}

#define WEIGHT_OPTIONS(options) QUANT_OPTION(options), CACHE_OPTIONS(options)
/* clang-format on */

/* Makes a check's failure bad usage of that option. */
enum status blame_option(struct invocation *call, const char *option, enum status checked,
                         struct error *err);

/* Checks the ISA, and chooses the device and a thread count if the user has not, logging why.
 * Call it straight after parsing, so that a mistake shows before any download. */
enum status device_options_resolve(struct invocation *call, struct device_options *options,
                                   struct error *err);

/* Takes resolved options. The caller releases *out with backend_destroy(). */
enum status device_options_create_backend(const struct device_options *options,
                                          struct backend **out, struct error *err);
