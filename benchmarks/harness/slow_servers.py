"""Servers on loopback that answer each request 20 ms late. benchmarks/storage.py starts them.

slow_servers.py files FOLDER    serves files and index pages
slow_servers.py relay PORT      passes requests on to another server
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import sys
from functools import partial

LATENCY_SECONDS = 0.02


async def serve_files(folder, reader, writer):
    while True:
        request = (await reader.readuntil(b"\r\n\r\n")).decode()
        await asyncio.sleep(LATENCY_SECONDS)
        method, path = request.split()[0], folder + request.split()[1]
        status, kind, body = "404 Not Found", "text/plain", b""
        if os.path.isdir(path):
            names = (f"{each.name}/" if each.is_dir() else each.name for each in os.scandir(path))
            status, kind = "200 OK", "text/html"
            body = "".join(f'<a href="{name}"></a>' for name in names).encode()
        elif os.path.isfile(path):
            part = re.search(r"bytes=(\d+)-(\d+)", request)
            status = "206 Partial Content" if part else "200 OK"
            with open(path, "rb", buffering=0) as file:
                file.seek(int(part[1]) if part else 0)
                body = file.read(int(part[2]) + 1 - int(part[1]) if part else -1)
        head = f"HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode())
        if method == "GET":
            writer.write(body)
        await writer.drain()


async def relay(port, reader, writer):
    async def pass_on(source, target, delay):
        with contextlib.suppress(ConnectionError):
            while content := await source.read(2**20):
                await asyncio.sleep(delay)
                target.write(content)
                await target.drain()
        target.close()

    replies, requests = await asyncio.open_connection("127.0.0.1", int(port), limit=2**20)
    await asyncio.gather(pass_on(reader, requests, LATENCY_SECONDS), pass_on(replies, writer, 0))


async def main(kind, argument):
    async def connected(handler, reader, writer):
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            await handler(argument, reader, writer)
        writer.close()

    handler = partial(connected, serve_files if kind == "files" else relay)
    server = await asyncio.start_server(handler, "127.0.0.1", 0, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
