/* serve.c: `shoal serve`: reads the options of a node that does everything. */
#include <string.h>

#include "base/macros.h"
#include "base/utf8.h"
#include "cli/address_option.h"
#include "cli/commands.h"
#include "cli/node.h"
#include "cli/shared_options.h"
#include "coordinator/coordinator.h"
#include "engine/engine.h"

enum {
    DEFAULT_MAX_QUEUE = 1024,
    DEFAULT_READER_TIMEOUT_S = 300,
    DEFAULT_DRAIN_TIMEOUT_S = 25, /* Within the 30 s that Kubernetes allows by default. */
    MAX_TIMEOUT_S = 24 * 60 * 60,
};

enum status command_serve(struct invocation *call, struct error *err)
{
    static const char *const kv_types[] = {"f16", NULL};
    int kv_type = 0;
    struct device_options device = {0};
    struct weight_options weights = {0};
    struct node_options node = {
        .grpc_address = DEFAULT_GRPC_ADDRESS,
        .http_address = DEFAULT_HTTP_ADDRESS,
        .max_queue = DEFAULT_MAX_QUEUE,
        .reader_timeout_s = DEFAULT_READER_TIMEOUT_S,
        .drain_timeout_s = DEFAULT_DRAIN_TIMEOUT_S,
        .worker.max_batch = ENGINE_DEFAULT_BATCH,
    };
    const struct option_spec options[] = {
        MODEL_ARGUMENT(&node.model),
        {"grpc", "HOST:PORT", "where to serve gRPC; port 0 picks one", .text = &node.grpc_address},
        {"http", "HOST:PORT", "where to serve HTTP; port 0 picks one", .text = &node.http_address},
        {"name", "NAME", "what clients call the model (default: MODEL)", .text = &node.name},
        WEIGHT_OPTIONS(&weights),
        {"kv-type", .help = "how keys and values are stored", .choice = &kv_type,
         .choices = kv_types},
        {"kv-memory", "SIZE", "memory for the KV cache (default: a share of what is available)",
         .size = &node.worker.kv_memory_bytes, .min = 1},
        {"max-context", "N", "tokens in one request (default: what the model and KV memory allow)",
         .integer = &node.worker.max_context, .min = 2},
        {"max-batch", "N", "requests that run at once", .integer = &node.worker.max_batch, .min = 1,
         .max = ENGINE_MAX_BATCH},
        {"max-queue", "N", "requests that may wait beyond those", .integer = &node.max_queue,
         .max = COORDINATOR_MAX_QUEUE},
        DEVICE_OPTIONS(&device),
        {"reader-timeout", "SECONDS", "drop a stream whose client reads nothing for this long",
         .integer = &node.reader_timeout_s, .min = 1, .max = MAX_TIMEOUT_S},
        {"drain-timeout", "SECONDS", "how long requests may go on after SIGINT or SIGTERM",
         .integer = &node.drain_timeout_s, .max = MAX_TIMEOUT_S},
    };
    TRY(options_parse(call, options, COUNT_OF(options), err));
    TRY(check_address_option(call, "--grpc", node.grpc_address, err));
    TRY(check_address_option(call, "--http", node.http_address, err));
    if (node.name == NULL)
        node.name = node.model;
    if (node.name[0] == '\0' || !utf8_validate(node.name, strlen(node.name), NULL))
        return usage_error(call, err, "the model's name, from --name or MODEL, must be UTF-8 text");
    TRY(device_options_resolve(call, &device, err));

    node.worker.isa = (enum isa)device.isa;
    node.worker.thread_count = device.threads;
    node.worker.model = (struct model_options){
        .quantise = weights.quantise,
        .layout = (enum layout)weights.layout,
        .cache_dir = weights.cache_dir,
        .cache_limit_bytes = weights.cache_limit_bytes,
    };
    return node_run(&node, err);
}
