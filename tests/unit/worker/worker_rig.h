/* worker_rig.h: a real worker with a tiny model, and a coordinator's end of sessions with it.
 * Tests run in an empty folder, which holds the pack cache. */
#pragma once

#include "net/rpc_client.h"
#include "proto/shoal/internal/worker.pb-c.h"
#include "worker/worker.h"

enum {
    RIG_HANDLES = 8,
    RIG_MAX_TOKENS = 2048,
    RIG_PROMPT_TOKENS = 40,
};

#define RIG_MODEL SOURCE_DIR "/tests/data/models/llama"
#define FINISH(name) SHOAL__INTERNAL__FINISH__FINISH_##name

struct rig {
    uv_loop_t loop;
    struct rpc_runtime *runtime;
    struct worker *worker;
    struct rpc_channel *channel;
    bool ready;
    struct error failure;
};

/* What has arrived for one handle, under its latest epoch. */
struct stream {
    uint32_t epoch;
    uint32_t end; /* The position after its last token. */
    uint32_t tokens[RIG_MAX_TOKENS];
    uint8_t digest[16];
    uint32_t cached_tokens;
    float logprob; /* This and the next two are the last token's. */
    uint32_t top_count;
    uint32_t top_id;
    Shoal__Internal__Finish finish;
    struct error failure;
};

struct peer {
    struct rpc_call *call;
    Shoal__Internal__WorkerHello hello; /* Its texts point to the three below. */
    char texts[3][80];
    Shoal__Internal__Load load;
    struct stream streams[RIG_HANDLES];
    bool closed;
    struct error result;
};

/* A valid greedy request, to be changed before it is sent. It points into itself. */
struct request {
    uint32_t prompt[RIG_PROMPT_TOKENS];
    Shoal__Internal__Parameters parameters;
    Shoal__Internal__RequestRecord record;
    Shoal__Internal__Start start;
    Shoal__Internal__Command command;
};

#define RUN_UNTIL(rig, condition) \
    while (!(condition))          \
    uv_run(&(rig)->loop, UV_RUN_ONCE)

/* Fills in the options that have no default. It does not wait for the load. */
void rig_start(struct rig *rig, struct worker_options options);
void rig_wait_ready(struct rig *rig);
void rig_stop(struct rig *rig); /* Fails the test if anything is left on the loop. */

void peer_connect(struct rig *rig, struct peer *peer);
void peer_greet(struct peer *peer, uint32_t protocol_version);
void peer_open(struct rig *rig, struct peer *peer); /* Connects, and exchanges hellos. */
void peer_send(struct peer *peer, Shoal__Internal__Command *command);
void peer_credit(struct peer *peer, uint64_t handle, uint32_t epoch, uint32_t position_limit);
void peer_cancel(struct peer *peer, uint64_t handle, uint32_t epoch);
void peer_expect_close(struct rig *rig, struct peer *peer, enum status status, const char *phrase);

/* With epoch 1, and credit for all of it. */
void request_init(struct request *request, const struct peer *peer, uint64_t handle,
                  uint32_t max_tokens);
/* Sends it, and waits for its last output. */
const struct stream *request_run(struct rig *rig, struct peer *peer, struct request *request);
