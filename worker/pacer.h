/* pacer.h: decides which steps wake the loop.
 *
 * A message's way to a client costs several wake-ups of threads, on cores that the compute threads
 * need. Where steps are much shorter than anyone could notice, several share one message. */
#pragma once

#include "engine/engine.h"

enum {
    PACER_INTERVAL_NS = 8000000
};

/* Starts as {0}. */
struct pacer {
    struct engine_stats stats;
    uint64_t reported_ns;
    bool holding; /* There is news that has not been reported. */
};

struct paced_step {
    struct engine_events events;
    struct engine_stats stats;
    bool more_work;
    uint64_t start_ns;
    uint64_t end_ns;
};

/* Whether to report now. News is held only if another step as long would end within the interval
 * of the last report, and never a first or last token, or a change in who runs or waits. */
bool pacer_step(struct pacer *pacer, const struct paced_step *step);

/* Whether there was news held, which the caller now reports. */
bool pacer_release(struct pacer *pacer, uint64_t now_ns);
