"""A WSGI application that takes a GPU in each of gunicorn's workers."""

from worker import report, take_gpu

take_gpu()
report()


def application(environment, start_response):
    start_response("200 OK", [])
    return [b"served"]
