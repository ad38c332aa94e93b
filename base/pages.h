/* pages.h: large zeroed allocations, on huge pages where the kernel offers them. */
#pragma once

#include <stddef.h>

/* Page-aligned; a page costs nothing until it is first written. NULL when memory runs out. */
void *pages_allocate(size_t bytes);
void pages_free(void *pages, size_t bytes); /* NULL is fine. */
