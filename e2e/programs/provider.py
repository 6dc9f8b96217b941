"""Serves the files of a directory over TLS, as an OpenID Connect issuer does, and takes audit events.

Usage: provider.py ADDRESS PORT, in a directory that has tls.crt and tls.key. Events go to the file `posted`.
"""

import http.server
import ssl
import sys


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with open("posted", "ab") as file:
            file.write(f"{self.headers['Authorization']}\t".encode() + body.strip() + b"\n")
        self.send_response(200)
        self.end_headers()


server = http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("tls.crt", "tls.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
