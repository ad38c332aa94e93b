/* pack_cache.c: names packs, and builds them under the cache's one lock.
 *
 * Readers take no lock, since a pack appears by rename. With one builder at a time, any draft that
 * the builder finds was left by a dead one, and two builders never count on the same free space. */
#include "model/load/pack_cache.h"

#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/sha256.h"
#include "base/size.h"
#include "model/load/cache_sweep.h"
#include "model/load/cancel.h"
#include "model/load/pack_write.h"

enum {
    LOCK_SLICE_MS = 100,
    LOCK_NOTICE_MS = 30 * 1000,
    LOCK_TIMEOUT_MS = 6 * 3600 * 1000,
};

struct request {
    const struct checkpoint *checkpoint;
    const uint8_t *fingerprint;
    const struct model_options *options;
    enum pack_kind kind;
    struct pack_order *orders;
    uint32_t count;
    struct path folder;
};

/* The packs that are not open yet. */
struct shortage {
    uint32_t count;
    uint64_t data_bytes, file_bytes;
};

static enum status take_lock(const struct request *request, int *lock, struct error *err)
{
    struct path path;
    TRY(path_join(&path, request->folder.text, "lock", err));
    for (uint64_t waited_ms = 0;; waited_ms += LOCK_SLICE_MS) {
        TRY(cancel_check(request->options->cancel, err));
        enum status status = file_lock(path.text, LOCK_SLICE_MS, lock, err);
        if (status != STATUS_DEADLINE || waited_ms >= LOCK_TIMEOUT_MS)
            return status;
        progress_mention("waiting for another process to pack weights");
        if (waited_ms % LOCK_NOTICE_MS == 0)
            log_info("waiting for another process that is packing weights in %s",
                     request->folder.text);
    }
}

static enum status find_path(const struct request *request, const struct pack_order *order,
                             struct path *out, struct error *err)
{
    char hex[2 * MODEL_FINGERPRINT_BYTES + 1];
    hex_encode(request->fingerprint, MODEL_FINGERPRINT_BYTES, hex);
    return path_format(out, err, "%s/%s%s-v%d.%d" CACHE_PACK_ENDING, request->folder.text, hex,
                       order->part, PACK_VERSION, LAYOUT_VERSION);
}

static enum status open_one(const struct request *request, struct pack_order *order,
                            struct error *err)
{
    struct path path;
    const struct pack_footer footer = pack_footer_for(&order->plan, request->fingerprint);
    TRY(find_path(request, order, &path, err));
    TRY(pack_open(path.text, &footer, request->kind, &order->pack, err));
    if (pack_plan_orders_fit(&order->plan, pack_data(order->pack)))
        return STATUS_OK;
    pack_close(order->pack);
    order->pack = NULL;
    return error_set(err, STATUS_CORRUPT, "the pack %s has a damaged column order", path.text);
}

/* Only the lock's holder may remove the unusable. */
static enum status open_cached(const struct request *request, bool locked, struct error *err)
{
    for (struct pack_order *order = request->orders; order < request->orders + request->count;
         order++) {
        const enum status status = order->pack != NULL ? STATUS_OK : open_one(request, order, err);
        if (status != STATUS_OK && status != STATUS_NOT_FOUND && status != STATUS_CORRUPT)
            return status;
        if (status == STATUS_CORRUPT && locked) {
            struct path path;
            log_warn("%s; rebuilding it", err->message);
            TRY(find_path(request, order, &path, err));
            unlink(path.text);
        }
    }
    return STATUS_OK;
}

static struct shortage shortage_of(const struct request *request)
{
    struct shortage shortage = {0};
    for (uint32_t i = 0; i < request->count; i++) {
        if (request->orders[i].pack != NULL)
            continue;
        shortage.count++;
        shortage.data_bytes += request->orders[i].plan.size_bytes;
        shortage.file_bytes += pack_file_bytes(request->orders[i].plan.size_bytes);
    }
    return shortage;
}

static enum status write_draft(const struct request *request, const struct pack_order *order,
                               struct progress *progress, uint64_t earlier_bytes, struct error *err)
{
    struct path path;
    struct file_draft draft;
    const struct pack_footer footer = pack_footer_for(&order->plan, request->fingerprint);
    TRY(find_path(request, order, &path, err));
    TRY(file_draft_open(&draft, path.text, err));
    enum status status = pack_write(draft.fd, path.text, &order->plan, &footer, request->options,
                                    progress, earlier_bytes, err);
    /* Otherwise the pack would hold other weights than its name says, for good. */
    if (status == STATUS_OK)
        status = checkpoint_check_unchanged(request->checkpoint, err);
    if (status == STATUS_OK)
        return file_draft_commit(&draft, err);
    file_draft_discard(&draft);
    return status;
}

static enum status build_each(const struct request *request, struct progress *progress,
                              struct error *err)
{
    uint64_t built_bytes = 0;
    for (struct pack_order *order = request->orders; order < request->orders + request->count;
         order++) {
        if (order->pack != NULL)
            continue;
        TRY(write_draft(request, order, progress, built_bytes, err));
        TRY(open_one(request, order, err));
        built_bytes += order->plan.size_bytes;
    }
    return STATUS_OK;
}

static enum status build_missing(const struct request *request, struct error *err)
{
    TRY(open_cached(request, true, err)); /* Whoever held the lock may have built them. */
    const struct shortage shortage = shortage_of(request);
    if (shortage.count == 0)
        return STATUS_OK;
    cache_sweep(request->options->cache_dir, shortage.file_bytes,
                request->options->cache_limit_bytes);
    if (shortage.count == 1)
        log_info("building a pack of %s in %s; later starts reuse it",
                 size_format(shortage.file_bytes).text, request->folder.text);
    else
        log_info("building %u packs, of %s in all, in %s; later starts reuse them", shortage.count,
                 size_format(shortage.file_bytes).text, request->folder.text);
    struct progress progress;
    progress_start(&progress, "packing weights", shortage.data_bytes, NULL);
    const enum status status = build_each(request, &progress, err);
    progress_finish(&progress);
    return status;
}

static enum status open_or_build(const struct request *request, struct error *err)
{
    TRY(open_cached(request, false, err));
    if (shortage_of(request).count == 0)
        return STATUS_OK;
    int lock = -1;
    TRY(take_lock(request, &lock, err));
    const enum status status = build_missing(request, err);
    file_unlock(lock);
    return status;
}

enum status pack_cache_open(const struct checkpoint *checkpoint, const uint8_t *fingerprint,
                            const struct model_options *options, enum pack_kind kind,
                            struct pack_order *orders, uint32_t count, struct error *err)
{
    struct request request = {checkpoint, fingerprint, options, kind, orders, .count = count};
    TRY(path_join(&request.folder, options->cache_dir, CACHE_PACKS_FOLDER, err));
    const enum status status = open_or_build(&request, err);
    if (status == STATUS_EXHAUSTED || status == STATUS_DENIED || status == STATUS_NOT_FOUND) {
        struct error cause = *err;
        error_record(err, status,
                     "%s; the packed weights need %s in a writable cache folder: make room, or "
                     "choose another with --cache-dir",
                     cause.message, size_format(shortage_of(&request).file_bytes).text);
    }
    for (uint32_t i = 0; status != STATUS_OK && i < count; i++) {
        pack_close(orders[i].pack);
        orders[i].pack = NULL;
    }
    return status;
}
