/* Record framing: an 8-byte length, its masked CRC, the payload, and the payload's masked CRC. */

#include "core.h"

/* The block that crc32c is fastest on. */
enum { CRC_BLOCK_BYTES = 3072, CACHE_LINE_BYTES = 64 };

static inline uint32_t mask_crc(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xA282EAD8u; }

static inline uint32_t masked_crc(const uint8_t *data, size_t size) {
    return mask_crc(crc32c(0, data, size));
}

bool check_record(Slice record, bool check_crc, uint8_t *destination) {
    if (record.size < HEADER_BYTES + FOOTER_BYTES) return false;
    const uint8_t *payload = record.data + HEADER_BYTES;
    size_t length = record.size - HEADER_BYTES - FOOTER_BYTES;
    if (load64(record.data) != length || masked_crc(record.data, 8) != load32(record.data + 8)) return false;
    uint32_t crc = 0;
    /* The checksum is bound by arithmetic, so the cache misses of the copy that follows overlap with it. */
    for (size_t start = 0; check_crc && start < length; start += CRC_BLOCK_BYTES) {
        size_t size = length - start < CRC_BLOCK_BYTES ? length - start : CRC_BLOCK_BYTES;
        for (size_t at = 0; at < size; at += CACHE_LINE_BYTES) PREFETCH_FOR_WRITE(destination + start + at);
        crc = crc32c(crc, payload + start, size);
    }
    return !check_crc || mask_crc(crc) == load32(payload + length);
}

size_t find_records(Slice data, size_t *position, uint8_t *spans, size_t room, bool check_crc, int *fault) {
    size_t count = 0, at = *position;
    *fault = NO_FAULT;
    while (count < room && data.size - at >= HEADER_BYTES) {
        const uint8_t *header = data.data + at, *payload = header + HEADER_BYTES;
        uint64_t length = load64(header);
        size_t left = data.size - at - HEADER_BYTES;
        if (masked_crc(header, 8) != load32(header + 8)) {
            *fault = LENGTH_FAULT;
            break;
        }
        if (left < FOOTER_BYTES || length > left - FOOTER_BYTES) break;
        if (check_crc && masked_crc(payload, length) != load32(payload + length)) {
            *fault = DATA_FAULT;
            break;
        }
        uint64_t span[3] = {0, at + HEADER_BYTES, length};
        memcpy(spans + count++ * sizeof span, span, sizeof span);
        at += HEADER_BYTES + length + FOOTER_BYTES;
    }
    *position = at;
    return count;
}

void frame_record(uint8_t *record, size_t payload_bytes) {
    uint64_t length = payload_bytes;
    memcpy(record, &length, 8);
    uint32_t of_length = masked_crc(record, 8), of_data = masked_crc(record + HEADER_BYTES, payload_bytes);
    memcpy(record + 8, &of_length, 4);
    memcpy(record + HEADER_BYTES + payload_bytes, &of_data, 4);
}
