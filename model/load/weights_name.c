/* weights_name.c: reads "model_file_base_name", and looks through a folder. */
#include "model/load/weights_name.h"

#include <dirent.h>
#include <string.h>

#include "base/json.h"
#include "base/macros.h"

#define ENDING ".safetensors"
#define MAX_SETTINGS_BYTES (16 * MIB)

bool weights_name_is_valid(const char *name)
{
    const char *ending = strrchr(name, '.');
    return ending != NULL && strcmp(ending, ENDING) == 0 && name[0] != '.' &&
           strlen(name) <= NAME_MAX && strchr(name, '/') == NULL && path_stays_inside(name);
}

bool weights_name_from_settings(const char *folder, struct path *name)
{
    struct error ignored; /* Whoever needs the settings themselves reports damage. */
    struct path path;
    json_t *settings = NULL;
    if (path_join(&path, folder, "quantize_config.json", &ignored) != STATUS_OK ||
        json_read_file(path.text, MAX_SETTINGS_BYTES, &settings, &ignored) != STATUS_OK)
        return false;
    const char *base = json_string_value(json_member(settings, "model_file_base_name"));
    const bool given = base != NULL && path_format(name, &ignored, "%s" ENDING, base) == STATUS_OK;
    json_decref(settings);
    return given && weights_name_is_valid(name->text);
}

bool weights_name_from_folder(const char *folder, struct path *name)
{
    DIR *entries = opendir(folder);
    if (entries == NULL)
        return false;
    struct error ignored;
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(entries)) != NULL;)
        if (weights_name_is_valid(entry->d_name) &&
            path_format(name, &ignored, "%s", entry->d_name) == STATUS_OK)
            count++;
    closedir(entries);
    return count == 1;
}
