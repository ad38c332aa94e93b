/* read.inc: defines read_span() with loads of VECTOR_BYTES, which the including file sets. */
typedef uint64_t read_vector __attribute__((vector_size(VECTOR_BYTES)));

static void read_span(const uint8_t *data, size_t bytes, struct read_pattern pattern)
{
    const size_t stream_bytes = bytes / pattern.streams;
    for (size_t offset = 0; offset < stream_bytes; offset += LINE_BYTES) {
        for (const uint8_t *line = data + offset; line < data + bytes; line += stream_bytes) {
            if (pattern.prefetch_bytes > 0)
                __builtin_prefetch(line + pattern.prefetch_bytes);
            UNROLL
            for (int part = 0; part < LINE_BYTES; part += VECTOR_BYTES) {
                read_vector value = *(const read_vector *)(line + part);
                OPAQUE(value);
            }
        }
    }
}
