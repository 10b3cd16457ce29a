"""The container's health check: exits with 0 while the service in it is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ["TILEWIRE_PORT"])
connection = HTTPConnection("127.0.0.1", port)
if os.environ.get("TILEWIRE_SSL_CERTFILE"):
    # The certificate is for the name that clients use, and this request carries no secret.
    connection = HTTPSConnection("127.0.0.1", port, context=ssl._create_unverified_context())
connection.request("GET", "/readyz")
response = connection.getresponse()
print(response.read().decode())
sys.exit(response.status != 200)
