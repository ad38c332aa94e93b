/* hub_settings.c: finds the cache, the endpoint and the token. */
#include "net/hub_settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "base/macros.h"
#include "base/unicode_file.h"

enum {
    DEFAULT_METADATA_TIMEOUT_S = 10,
    DEFAULT_STALL_TIMEOUT_S = 30,
    MAX_TIMEOUT_S = 3600,
};

/* NULL if it is unset or empty. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value != NULL && value[0] != '\0' ? value : NULL;
}

static const char *either_variable(const char *name, const char *other_name)
{
    return variable(name) != NULL ? variable(name) : variable(other_name);
}

static bool is_true(const char *value)
{
    return value != NULL && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                             strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

/* No shell has expanded the "~" in a unit file or a container's settings. */
static enum status expand_home(const char *value, struct path *out, struct error *err)
{
    const char *home = variable("HOME");
    if (home != NULL && strncmp(value, "~/", 2) == 0)
        return path_join(out, home, value + 2, err);
    return path_format(out, err, "%s", value);
}

/* The chosen path if there is one, or else name in the Hugging Face home folder. */
static enum status locate(const char *chosen, const char *name, struct path *out, struct error *err)
{
    if (chosen != NULL)
        return expand_home(chosen, out, err);
    const char *home = variable("HF_HOME");
    TRY(home != NULL ? expand_home(home, out, err) : file_user_cache("huggingface", out, err));
    return path_join(out, out->text, name, err);
}

static enum status read_timeout(const char *name, double default_s, uint64_t *timeout_ms,
                                struct error *err)
{
    const char *value = variable(name);
    char *end = NULL;
    double seconds = value != NULL ? strtod(value, &end) : default_s;
    if (value != NULL && (*end != '\0' || !(seconds > 0)))
        return error_set(err, STATUS_INVALID, "%s must be a positive number of seconds, not '%s'",
                         name, value);
    *timeout_ms = (uint64_t)(MIN_OF(seconds, MAX_TIMEOUT_S) * 1000) + 1;
    return STATUS_OK;
}

enum status hub_settings_read(struct hub_settings *settings, struct error *err)
{
    const char *endpoint = variable("HF_ENDPOINT");
    settings->endpoint = endpoint != NULL ? endpoint : "https://huggingface.co";
    settings->ca_file = either_variable("CURL_CA_BUNDLE", "SSL_CERT_FILE");
    settings->ca_folder = variable("SSL_CERT_DIR");
    settings->offline = is_true(either_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
    TRY(read_timeout("HF_HUB_ETAG_TIMEOUT", DEFAULT_METADATA_TIMEOUT_S,
                     &settings->metadata_timeout_ms, err));
    TRY(read_timeout("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_STALL_TIMEOUT_S,
                     &settings->stall_timeout_ms, err));
    return locate(either_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", &settings->cache,
                  err);
}

static enum status copy_token(const char *source, const char *text, char token[HUB_TOKEN_BYTES],
                              struct error *err)
{
    static const char blanks[] = " \t\r\n";
    text += strspn(text, blanks);
    size_t length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (length >= HUB_TOKEN_BYTES || text[length + strspn(text + length, blanks)] != '\0')
        return error_set(err, STATUS_INVALID,
                         "%s must hold one token, of fewer than %d printable characters", source,
                         HUB_TOKEN_BYTES);
    memcpy(token, text, length);
    token[length] = '\0';
    return STATUS_OK;
}

enum status hub_settings_read_token(char token[HUB_TOKEN_BYTES], struct error *err)
{
    token[0] = '\0';
    const char *given = either_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given != NULL)
        return copy_token("HF_TOKEN", given, token, err);

    struct path path;
    struct bytes content;
    enum status status = locate(variable("HF_TOKEN_PATH"), "token", &path, err);
    if (status == STATUS_OK)
        status = unicode_file_read(path.text, 4 * HUB_TOKEN_BYTES, &content, err);
    if (status != STATUS_OK) {
        if (status != STATUS_NOT_FOUND)
            log_warn("going on without a Hugging Face token: %s", err->message);
        return STATUS_OK;
    }
    status = copy_token(path.text, content.data, token, err);
    bytes_free(&content);
    return status;
}
