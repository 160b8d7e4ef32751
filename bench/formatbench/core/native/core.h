/* Framing, parsing and encoding of TFRecord data, free of Python so that it can run without the GIL.
 *
 * Another thread may modify any input concurrently. So a size is read once and then checked, and a second
 * pass revalidates everything that the first pass read. */

#ifndef FORMATBENCH_CORE_H
#define FORMATBENCH_CORE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Big-endian machines use the protobuf path."
#endif

enum { HEADER_BYTES = 12, FOOTER_BYTES = 4, MAX_RECORD_BYTES = INT32_MAX };
enum { NO_FAULT, LENGTH_FAULT, DATA_FAULT };
/* The fields of Feature. */
enum { BYTES_LIST = 1, FLOAT_LIST = 2, INT64_LIST = 3 };

#ifdef __GNUC__
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define PREFETCH_FOR_WRITE(address) __builtin_prefetch(address, 1, 2)
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#else
#define ALWAYS_INLINE static inline
#define PREFETCH_FOR_WRITE(address)
#define RARELY(condition) (condition)
#endif

/* The tag of a length-delimited field. */
#define TAG(number) ((uint8_t)((number) << 3 | 2))

typedef struct {
    const uint8_t *data;
    size_t size;
} Slice;

static inline uint32_t load32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t load64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

/* crc32c.c */

/* Call once before the others. Returns the name of the instructions that crc32c will use. */
const char *crc32c_start(void);
/* `previous` is the checksum of the preceding bytes, or 0. */
uint32_t crc32c(uint32_t previous, const uint8_t *data, size_t size);
uint32_t crc32c_by_table(uint32_t previous, const uint8_t *data, size_t size);

/* frame.c */

/* Stores 0, the start and the length of up to `room` valid payloads in `spans`, moving `position` past them.
 */
size_t find_records(Slice data, size_t *position, uint8_t *spans, size_t room, bool check_crc, int *fault);
/* Writes the header and the footer around the payload at `record + HEADER_BYTES`. */
void frame_record(uint8_t *record, size_t payload_bytes);

/* Whether `record` is exactly one valid record. `destination` has room for its payload, and is prefetched. */
bool check_record(Slice record, bool check_crc, uint8_t *destination);

/* scan.c */

/* Consecutive records of a file, and the memory that they are split into. Integers are int64. */
typedef struct {
    int descriptor;
    bool check_crc;
    Slice key;
    size_t record_count;
    const uint8_t *offsets; /* the file offset of each record, then the end of the last */
    uint8_t *values, *ends; /* the value of `key` in each record, and its end; the first end is an input */
    uint8_t *rest, *spans;  /* each payload without `key`, and 0, its start and its length */
    size_t values_size, rest_size;
} Scan;

/* False if a read fails, memory is too small, or a record is invalid or lacks one bytes value for the key. */
bool scan_records(const Scan *scan);

/* parse.c */

enum { NO_KIND = -1, UNSEEN = -2 };

/* The location of one key's values in one record. */
typedef struct {
    const uint8_t *data;
    uint32_t size;
    int32_t count; /* or NO_KIND or UNSEEN */
} Cell;

/* The tags, lengths and key that preceded a key's values when it was last parsed. */
typedef struct {
    uint8_t head[64];
    uint32_t head_size; /* 0 if there is no pattern */
    uint32_t entry_size, item_size;
    uint32_t cell_size; /* the cell ends where the entry does */
    int32_t count;
} Pattern;

typedef struct {
    Slice key;
    int kind;
    size_t follower; /* the requested key that followed in the previous record */
    Pattern pattern;
    /* Totals from locate_record. */
    size_t count, bytes;
    int32_t each;
    bool any_absent;
    /* Memory for fill_column, sized by those totals. */
    void *values;
    int64_t *items, *offsets; /* no offsets are written if they are NULL */
    bool *absent;
} Wanted;

/* Finds the `entries` of an Example, the first `entry` that has `key`, and its single bytes `value`. */
bool find_bytes_entry(Slice record, Slice key, Slice *entries, Slice *entry, Slice *value);
/* Fills a cell for each key. False unless the record is valid, canonical, and of the requested types. */
bool locate_record(Slice record, bool first, Wanted *wanted, size_t keys, Cell *cells);
/* Copies one key's values out of `records` cells that are `stride` apart. False if they are not valid. */
bool fill_column(const Wanted *column, const Cell *cells, size_t stride, size_t records);

/* encode.c */

typedef struct {
    Slice key;
    int kind;
    Slice values, items, offsets;
} Column;

typedef enum { ENCODED, BAD_OFFSETS, TOO_LARGE } Outcome;

/* Stores the size of each column's packed values in `bodies`, and that of the framed record in `size`. */
Outcome measure_record(const Column *columns, size_t keys, size_t row, uint32_t *bodies, size_t *size);
/* Writes exactly the `size` bytes that were measured, or fails. */
Outcome write_record(const Column *columns, size_t keys, size_t row, const uint32_t *bodies, uint8_t *out,
                     size_t size);

#endif
