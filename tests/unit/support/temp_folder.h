/* temp_folder.h: a checked fixture that runs each test inside an empty folder of its own. */
#pragma once

/* tcase_add_checked_fixture(tests, temp_folder_enter, temp_folder_leave) */
void temp_folder_enter(void);
void temp_folder_leave(void); /* Deletes it. */

void put_file(const char *path, const char *text); /* Makes missing folders. */
