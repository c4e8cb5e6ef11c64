from django.tasks import task

from shop.models import Order


@task
def write_invoice(order_id):
    """Safe to repeat, as a task runs again if its worker dies."""
    order = Order.objects.get(id=order_id)
    total = order.quantity * order.product.price_cents / 100
    order.invoice = f"Order {order.id}: {order.quantity} x {order.product.name}, {total:.2f} EUR"
    order.save(update_fields=["invoice"])
    return order.invoice
