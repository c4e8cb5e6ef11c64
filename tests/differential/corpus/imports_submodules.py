import email.mime.text
import wsgiref.util
import xml.dom.minidom
import xml.sax.saxutils as saxutils

from tests.differential.calls import submit


def create_message():
    class Message:
        content_type = email.mime.text.MIMEText("a").get_content_type()

    return Message.content_type


def get_tag(package=xml):
    return (lambda: package.dom.minidom.parseString("<b/>").documentElement.tagName)()


submit(create_message)
submit(lambda: next(wsgiref.util.is_hop_by_hop(name) for name in ["te"]))
submit(get_tag)
submit(lambda: saxutils.escape("<"))
