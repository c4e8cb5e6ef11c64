from tests.differential.calls import submit

handlers = []


class Handler:
    def __init_subclass__(cls, *, extension):
        cls.extension = extension
        handlers.append(cls)


class JsonHandler(Handler, extension="json"):
    pass


def list_handlers(handler):
    return [(cls.extension, cls is type(handler)) for cls in handlers]


def define_handler():
    class JobHandler(Handler, extension="job"):
        pass

    return list_handlers(JobHandler())


submit(list_handlers, JsonHandler())
submit(define_handler)
submit(list_handlers, JsonHandler())


class TextHandler(Handler, extension="txt"):
    pass


submit(list_handlers, TextHandler())
