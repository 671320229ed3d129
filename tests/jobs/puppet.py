"""A job that does what a test tells it.

Each line of input is a JSON string of Python. It runs in this module, and if it ends in an
expression, the value comes back as one line of JSON.
"""


def _serve():
    import ast
    import json
    import sys
    import traceback

    for line in sys.stdin:
        body = ast.parse(json.loads(line)).body
        last = body.pop().value if body and isinstance(body[-1], ast.Expr) else ast.Constant(None)
        try:
            exec(compile(ast.Module(body, []), __file__, "exec"), globals())
            last = ast.fix_missing_locations(ast.Expression(last))
            answer = json.dumps(
                {"value": eval(compile(last, __file__, "eval"), globals())}, default=lambda _: None
            )
        except Exception:
            answer = json.dumps({"error": traceback.format_exc()})
        print(answer, flush=True)


if __name__ == "__main__":
    _serve()
