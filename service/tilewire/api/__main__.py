"""The entry point of an HTTP process."""

from tilewire.pool.subprocesses import join_parent, receive_start_message

if __name__ == "__main__":
    supervisor = join_parent()
    start, received = receive_start_message(supervisor)

    from tilewire.api.server import serve_http

    serve_http(supervisor, start, received)
