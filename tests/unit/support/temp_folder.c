/* temp_folder.c: makes and deletes the folder that a test works in. */
#include "support/temp_folder.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "support/suite.h"

static struct path folder;

void temp_folder_enter(void)
{
    struct error err;
    const char *parent = getenv("TMPDIR");
    assert_ok(path_join(&folder, parent != NULL ? parent : "/tmp", "shoal-XXXXXX", &err), err);
    ck_assert(mkdtemp(folder.text) != NULL && chdir(folder.text) == 0);
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place)
{
    (void)info, (void)kind, (void)place;
    return remove(path);
}

void temp_folder_leave(void)
{
    ck_assert_int_eq(chdir("/"), 0);
    ck_assert_int_eq(nftw(folder.text, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
}

void put_file(const char *path, const char *text)
{
    struct error err;
    assert_ok(file_make_parent(path, &err), err);
    FILE *file = fopen(path, "w");
    ck_assert(file != NULL && fputs(text, file) >= 0 && fclose(file) == 0);
}
