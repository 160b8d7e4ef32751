"""An HTTP relay on loopback that counts what passes, and can be made slow, faulty or absent.

It shares no code with formatbench, so its counts are independent. `s3_server.Relay` starts and controls it,
with a line of JSON on standard input for each command, which is answered with the counts.
"""

import asyncio
import json
import ssl
import sys

LOOPBACK = "127.0.0.1"
BUFFER_BYTES = 1 << 20
ERROR_RESPONSES = {
    "busy": (503, "SlowDown"),
    "deny": (403, "AccessDenied"),
    "moved": (301, "PermanentRedirect"),
}


class Relay:
    def __init__(self, upstream, port, certificate):
        self.tls = self.demand = self.region = None
        if certificate:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(certificate)
        self.upstream, self.port, self.listener = upstream, port, None
        self.delay, self.fault, self.after, self.times = 0, None, 0, None
        self.counts = {"requests": 0, "bytes": 0, "uploaded": 0, "most_at_once": 0}
        self.log, self.clients, self.in_flight_count = [], set(), 0

    async def start_listening(self):
        self.listener = await asyncio.start_server(
            self.serve_client, LOOPBACK, self.port, limit=BUFFER_BYTES, backlog=512, ssl=self.tls
        )

    def drop_connections(self):
        self.listener.close()
        for client in self.clients:
            client.transport.abort()

    async def apply_command(self, command):
        response = self.counts | {"port": self.port, "log": self.log if command.pop("log", False) else []}
        if command.pop("reset", False):
            self.counts, self.log = dict.fromkeys(self.counts, 0), []
        vars(self).update(command)
        if self.fault == "vanish" and not self.after:
            self.drop_connections()
        elif "fault" in command and not self.listener.is_serving():
            await self.start_listening()
        return response

    def pop_fault(self):
        if self.after:
            self.after -= 1
            return None
        if self.times is not None:
            self.times -= 1
            return self.fault if self.times >= 0 else None
        return self.fault

    async def serve_client(self, from_client, to_client):
        self.clients.add(to_client)
        to_server = None
        try:
            from_server, to_server = await asyncio.open_connection(
                LOOPBACK, self.upstream, limit=BUFFER_BYTES
            )
            while True:
                head = await from_client.readuntil(b"\r\n\r\n")
                self.in_flight_count += 1
                try:
                    await self.forward_request(head, from_client, to_client, from_server, to_server)
                finally:
                    self.in_flight_count -= 1
        except OSError, EOFError:
            pass
        finally:
            self.clients.discard(to_client)
            for writer in filter(None, (to_client, to_server)):
                writer.close()

    async def forward_request(self, head, from_client, to_client, from_server, to_server):
        (method, target, _), headers = parse_head(head)
        self.counts["requests"] += 1
        self.counts["most_at_once"] = max(self.counts["most_at_once"], self.in_flight_count)
        self.log.append(f"{method} {target} {headers.get('range', '')}".strip())
        fault = self.pop_fault()
        if self.demand and self.demand not in str(headers):
            fault = "deny"
        if self.region and f"/{self.region}/s3/" not in headers["authorization"]:
            fault = "moved"
        if fault == "vanish":
            self.drop_connections()
        if fault == "silent":
            while await from_client.read(BUFFER_BYTES):
                pass
        if fault in ("vanish", "silent", "reset"):
            to_client.transport.abort()
            raise EOFError
        if "expect" in headers:
            to_client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = [chunk async for chunk in iter_body_chunks(from_client, headers)]
        self.counts["uploaded"] += sum(map(len, body))
        if self.delay:
            await asyncio.sleep(self.delay)
        if fault in ERROR_RESPONSES:
            status, code = ERROR_RESPONSES[fault]
            # It quotes the request's signature, as real servers do.
            text = f"<Error><Code>{code}</Code><Message>{headers.get('authorization')}</Message></Error>"
            region = f"x-amz-bucket-region: {self.region}\r\n" if self.region else ""
            start = f"HTTP/1.1 {status} No\r\n{region}Content-Length: {len(text)}\r\n\r\n"
            to_client.write((start + ("" if method == "HEAD" else text)).encode())
            return
        to_server.write(b"".join([head, *body]))
        status = "100"
        while status == "100":
            head = await from_server.readuntil(b"\r\n\r\n")
            (_, status, _), headers = parse_head(head)
        to_client.write(head)
        path, _, query = target.partition("?")
        is_file_content = (
            method == "GET" and status in ("200", "206") and "/" in path.strip("/") and "upload" not in query
        )
        async for chunk in iter_body_chunks(from_server, {} if method == "HEAD" else headers):
            if fault == "cut":
                to_client.write(chunk[: len(chunk) // 2])
                raise EOFError
            self.counts["bytes"] += len(chunk) * is_file_content
            to_client.write(chunk)
            await to_client.drain()


def parse_head(head):
    first, *lines = head.decode("latin-1").strip().split("\r\n")
    fields = (line.partition(":") for line in lines)
    return [*first.split(" ", 2), ""][:3], {name.lower(): value.strip() for name, _, value in fields}


async def iter_body_chunks(reader, headers):
    """Yield a body in its wire encoding."""
    if "chunked" in headers.get("transfer-encoding", ""):
        while size := int((line := await reader.readuntil(b"\r\n")).split(b";")[0], 16):
            yield line + await reader.readexactly(size + 2)
        while not line.endswith(b"\r\n\r\n"):
            line += await reader.readuntil(b"\r\n")
        yield line
        return
    remaining_bytes = int(headers.get("content-length", 0))
    while remaining_bytes:
        if not (chunk := await reader.read(min(remaining_bytes, BUFFER_BYTES))):
            raise EOFError
        remaining_bytes -= len(chunk)
        yield chunk


async def main(upstream, port, certificate=None):
    relay = Relay(int(upstream), int(port), certificate)
    await relay.start_listening()
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await relay.apply_command(json.loads(line))), flush=True)
    relay.drop_connections()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
