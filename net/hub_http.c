/* hub_http.c: drives libcurl. Redirects are followed here, so that the token and the proxy are
 * decided afresh for each host. */
#include "net/hub_http.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/macros.h"
#include "base/random.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_CONNECT_MS = 30000,
    STALL_BYTES = 1024, /* Less than this within the timeout is a stall. */
    RECEIVE_BUFFER_BYTES = 512 * 1024,
    FIRST_BACK_OFF_MS = 250,
    MAX_BACK_OFF_DOUBLINGS = 6,
    MAX_RETRY_AFTER_S = 300,
    CANCEL_POLL_MS = 20,
    ORIGIN_BYTES = 320,
};

struct origin {
    char text[ORIGIN_BYTES]; /* SCHEME://HOST[:PORT], with no password, path or signature. */
    bool secure, loopback;
};

struct hub_http {
    const struct hub_settings *settings;
    const atomic_bool *cancel;
    CURL *curl;
    struct origin hub;
    struct curl_slist *authorization; /* NULL without a token. */
    char curl_error[CURL_ERROR_SIZE];
};

/* One request and its response. */
struct exchange {
    struct hub_http *http;
    const struct hub_query *query;
    struct hub_reply *reply;
    struct origin origin;
    uint64_t timeout_ms;
    uint64_t moved_ms, moved_bytes; /* When the transfer last showed life, and its size then. */
    enum status status;             /* Why a callback ended it. */
    struct error *err;
};

static bool is_loopback(const char *host)
{
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1)
        return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0;
}

/* False unless it is an HTTP or HTTPS URL. */
static bool parse_origin(const char *url, struct origin *origin)
{
    CURLU *parsed = curl_url();
    char *scheme = NULL;
    char *host = NULL;
    char *port = NULL;
    bool valid = parsed != NULL && curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
                 curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
                 curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
                 (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0);
    if (valid) {
        curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
        origin->secure = strcmp(scheme, "https") == 0;
        origin->loopback = is_loopback(host);
        valid = snprintf(origin->text, ORIGIN_BYTES, "%s://%s%s%s", scheme, host,
                         port != NULL ? ":" : "", port != NULL ? port : "") < ORIGIN_BYTES;
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return valid;
}

static enum status configure(struct hub_http *http, struct error *err)
{
    if (!parse_origin(http->settings->endpoint, &http->hub))
        return error_set(err, STATUS_INVALID,
                         "HF_ENDPOINT must be a URL that starts with https:// or http://");
    char token[HUB_TOKEN_BYTES];
    TRY(hub_settings_read_token(token, err));
    if (token[0] != '\0') {
        char header[HUB_TOKEN_BYTES + 32];
        snprintf(header, sizeof header, "Authorization: Bearer %s", token);
        http->authorization = curl_slist_append(NULL, header);
    }
    http->curl = curl_easy_init();
    if (http->curl == NULL || (token[0] != '\0' && http->authorization == NULL))
        return error_no_memory(err);
    curl_easy_setopt(http->curl, CURLOPT_USERAGENT, "shoal");
    curl_easy_setopt(http->curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(http->curl, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(http->curl, CURLOPT_ERRORBUFFER, http->curl_error);
    curl_easy_setopt(http->curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(http->curl, CURLOPT_CONNECTTIMEOUT_MS, (long)MAX_CONNECT_MS);
    curl_easy_setopt(http->curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    if (http->settings->ca_file != NULL)
        curl_easy_setopt(http->curl, CURLOPT_CAINFO, http->settings->ca_file);
    if (http->settings->ca_folder != NULL)
        curl_easy_setopt(http->curl, CURLOPT_CAPATH, http->settings->ca_folder);
    return STATUS_OK;
}

enum status hub_http_create(const struct hub_settings *settings, const atomic_bool *cancel,
                            struct hub_http **out, struct error *err)
{
    struct hub_http *http = calloc(1, sizeof *http);
    if (http == NULL)
        return error_no_memory(err);
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK) {
        free(http);
        return error_set(err, STATUS_INTERNAL, "cannot start libcurl");
    }
    http->settings = settings;
    http->cancel = cancel;
    enum status status = configure(http, err);
    if (status == STATUS_OK)
        *out = http;
    else
        hub_http_destroy(http);
    return status;
}

void hub_http_destroy(struct hub_http *http)
{
    if (http == NULL)
        return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    curl_global_cleanup();
    free(http);
}

const char *hub_http_origin(const struct hub_http *http)
{
    return http->hub.text;
}

bool hub_http_has_token(const struct hub_http *http)
{
    return http->authorization != NULL;
}

enum status hub_http_check_cancel(const struct hub_http *http, struct error *err)
{
    if (http->cancel != NULL && atomic_load(http->cancel))
        return error_set(err, STATUS_CANCELLED, "the download was cancelled");
    return STATUS_OK;
}

static uint64_t parse_number(const char *text)
{
    return isdigit((unsigned char)text[0]) ? strtoull(text, NULL, 10) : HUB_UNKNOWN;
}

static void record_header(struct hub_reply *reply, const char *name, const char *value)
{
    const struct {
        const char *name;
        char *text;
        uint64_t *number;
    } known[] = {
        {"X-Repo-Commit", .text = reply->commit},
        {"ETag", .text = reply->etag},
        {"X-Linked-Etag", .text = reply->linked_etag},
        {"X-Error-Code", .text = reply->error_code},
        {"X-Error-Message", .text = reply->error_message},
        {"Content-Length", .number = &reply->content_length},
        {"X-Linked-Size", .number = &reply->linked_size},
        {"Retry-After", .number = &reply->retry_after_s},
    };
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (strcasecmp(name, known[i].name) != 0)
            continue;
        if (known[i].number != NULL)
            *known[i].number = parse_number(value);
        else
            snprintf(known[i].text, HUB_HEADER_BYTES, "%s", value);
    }
    if (strcasecmp(name, "Content-Range") == 0 && strncasecmp(value, "bytes ", 6) == 0)
        reply->range_start = parse_number(value + 6);
}

static size_t on_header(char *data, size_t unit, size_t size, void *context)
{
    struct exchange *exchange = context;
    char line[2 * HUB_HEADER_BYTES];
    snprintf(line, sizeof line, "%.*s", (int)size, data);
    line[strcspn(line, "\r\n")] = '\0';
    char *value = line;
    const char *name = strsep(&value, ":");
    if (value != NULL)
        record_header(exchange->reply, name, value + strspn(value, " \t"));
    return unit * size;
}

static size_t on_body(char *data, size_t unit, size_t size, void *context)
{
    struct exchange *exchange = context;
    struct hub_reply *reply = exchange->reply;
    const struct hub_query *query = exchange->query;
    curl_easy_getinfo(exchange->http->curl, CURLINFO_RESPONSE_CODE, &reply->code);
    if (query->sink != NULL && (reply->code == 200 || reply->code == 206))
        exchange->status = query->sink(query->context, reply, data, unit * size, exchange->err);
    return exchange->status == STATUS_OK ? unit * size : 0;
}

/* libcurl calls this at least once a second. */
static int on_tick(void *context, curl_off_t expected, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent)
{
    (void)expected, (void)to_send, (void)sent;
    struct exchange *exchange = context;
    uint64_t now_ms = clock_now_ms();
    /* The body of a refusal is not progress, so an endless one ends as a stall. */
    bool wanted = exchange->reply->code == 200 || exchange->reply->code == 206;
    if (wanted && (uint64_t)received >= exchange->moved_bytes + STALL_BYTES) {
        exchange->moved_bytes = (uint64_t)received;
        exchange->moved_ms = now_ms;
    }
    if (exchange->status == STATUS_OK)
        exchange->status = hub_http_check_cancel(exchange->http, exchange->err);
    if (exchange->status == STATUS_OK && now_ms - exchange->moved_ms > exchange->timeout_ms)
        exchange->status = error_set(exchange->err, STATUS_UNAVAILABLE, "%s stalled for %.0f s",
                                     exchange->origin.text, (double)exchange->timeout_ms / 1000);
    return exchange->status != STATUS_OK;
}

static enum status explain_curl(const struct exchange *exchange, CURLcode code, struct error *err)
{
    const char *detail = exchange->http->curl_error;
    if (detail[0] == '\0')
        detail = curl_easy_strerror(code);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return error_set(err, STATUS_PRECONDITION,
                         "cannot verify %s: %s; SSL_CERT_FILE names the certificates to trust",
                         exchange->origin.text, detail);
    return error_set(err, STATUS_UNAVAILABLE, "the connection to %s failed: %s",
                     exchange->origin.text, detail);
}

static enum status perform(struct exchange *exchange, const char *url)
{
    struct hub_http *http = exchange->http;
    struct hub_reply *reply = exchange->reply;
    const struct hub_query *query = exchange->query;
    reply->code = 0;
    reply->from_hub = strcasecmp(exchange->origin.text, http->hub.text) == 0;
    reply->etag[0] = reply->error_code[0] = reply->error_message[0] = '\0';
    reply->content_length = reply->range_start = reply->retry_after_s = HUB_UNKNOWN;
    exchange->moved_ms = clock_now_ms();
    exchange->moved_bytes = 0;

    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", query->offset);
    CURL *curl = http->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, query->sink != NULL ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_RANGE, query->offset > 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, reply->from_hub ? http->authorization : NULL);
    curl_easy_setopt(curl, CURLOPT_PROXY, exchange->origin.loopback ? "" : NULL);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, exchange);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply->code);
    log_debug("%s %s from %s: HTTP %ld", query->sink != NULL ? "GET" : "HEAD", query->name,
              exchange->origin.text, reply->code);
    TRY(exchange->status);
    if (code != CURLE_OK)
        return explain_curl(exchange, code, exchange->err);
    if (reply->code == 408 || reply->code == 429 || reply->code >= 500)
        return error_set(exchange->err, STATUS_UNAVAILABLE, "%s answered HTTP %ld%s",
                         exchange->origin.text, reply->code,
                         reply->code == 429 ? " (too many requests)" : "");
    return STATUS_OK;
}

static enum status follow_redirects(struct exchange *exchange, const char *url, struct error *err)
{
    const struct hub_reply *reply = exchange->reply;
    for (int redirects = 0; redirects <= MAX_REDIRECTS; redirects++) {
        TRY(perform(exchange, url));
        char *location = NULL;
        curl_easy_getinfo(exchange->http->curl, CURLINFO_REDIRECT_URL, &location);
        /* A CDN's signed address may be good for GET alone, and the hub has said all by then. */
        bool described = exchange->query->sink == NULL && reply->linked_etag[0] != '\0' &&
                         reply->linked_size != HUB_UNKNOWN;
        if (location == NULL || described)
            return STATUS_OK;
        struct origin next;
        if (!parse_origin(location, &next) || (exchange->origin.secure && !next.secure))
            return error_set(err, STATUS_PRECONDITION, "%s redirected to an address that is not %s",
                             exchange->origin.text, exchange->origin.secure ? "HTTPS" : "HTTP");
        exchange->origin = next;
        url = location;
    }
    return error_set(err, STATUS_PRECONDITION, "%s redirected more than %d times",
                     exchange->http->hub.text, MAX_REDIRECTS);
}

static bool append_escaped(struct bytes *url, const char *text, const char *kept)
{
    bool whole = true;
    for (const unsigned char *c = (const unsigned char *)text; *c != '\0' && whole; c++) {
        char piece[4];
        bool plain = isalnum(*c) || strchr(kept, *c) != NULL;
        whole = bytes_append(url, piece, (size_t)sprintf(piece, plain ? "%c" : "%%%02X", *c));
    }
    return whole;
}

static bool build_url(const char *endpoint, const struct hub_query *query, struct bytes *url)
{
    size_t length = strlen(endpoint);
    while (endpoint[length - 1] == '/')
        length--;
    const bool lists = query->lists_files;
    return bytes_append(url, endpoint, length) &&
           append_escaped(url, lists ? "/api/models/" : "/", "/") &&
           append_escaped(url, query->id, "-._/") &&
           append_escaped(url, lists ? "/revision/" : "/resolve/", "/") &&
           append_escaped(url, query->revision, "-._") &&
           (lists || (bytes_append(url, "/", 1) && append_escaped(url, query->name, "-._/")));
}

enum status hub_http_send(struct hub_http *http, const struct hub_query *query,
                          struct hub_reply *reply, struct error *err)
{
    *reply = (struct hub_reply){.linked_size = HUB_UNKNOWN, .retry_after_s = HUB_UNKNOWN};
    struct exchange exchange = {
        .http = http,
        .query = query,
        .reply = reply,
        .origin = http->hub,
        .timeout_ms = query->sink != NULL ? http->settings->stall_timeout_ms
                                          : http->settings->metadata_timeout_ms,
        .err = err,
    };
    struct bytes url = {0};
    enum status status = build_url(http->settings->endpoint, query, &url)
                             ? follow_redirects(&exchange, url.data, err)
                             : error_no_memory(err);
    bytes_free(&url);
    return status;
}

enum status hub_http_back_off(const struct hub_http *http, const struct hub_reply *reply,
                              uint32_t failures, struct error *err)
{
    uint64_t wait_ms = (uint64_t)FIRST_BACK_OFF_MS << MIN_OF(failures - 1, MAX_BACK_OFF_DOUBLINGS);
    /* Jitter keeps the hosts of a cluster, which all start together, from retrying together. */
    wait_ms -= random_mix(clock_now_ns()) % (wait_ms / 4);
    if (reply->retry_after_s != HUB_UNKNOWN)
        wait_ms = MIN_OF(reply->retry_after_s, MAX_RETRY_AFTER_S) * 1000;
    log_warn("%s; trying again in %.1f s", err->message, (double)wait_ms / 1000);
    for (uint64_t end_ms = clock_now_ms() + wait_ms; clock_now_ms() < end_ms;) {
        TRY(hub_http_check_cancel(http, err));
        nanosleep(&(struct timespec){.tv_nsec = CANCEL_POLL_MS * 1000000L}, NULL);
    }
    return STATUS_OK;
}
