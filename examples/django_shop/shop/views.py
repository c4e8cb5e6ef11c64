from django import forms
from django.db import IntegrityError, transaction
from django.db.models import F
from django.http import JsonResponse
from django.tasks.exceptions import TaskResultDoesNotExist
from django.views.decorators.http import require_POST

from shop.models import Product
from shop.tasks import write_invoice


class OrderForm(forms.Form):
    product = forms.ModelChoiceField(Product.objects.all())
    quantity = forms.IntegerField(min_value=1, max_value=1000)


@require_POST
def create_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    product, quantity = form.cleaned_data["product"], form.cleaned_data["quantity"]
    try:
        with transaction.atomic():
            order = product.order_set.create(quantity=quantity)
            result = write_invoice.enqueue(order.id)
            # A negative stock violates a constraint, which rolls back both the order and its task.
            Product.objects.filter(pk=product.pk).update(stock=F("stock") - quantity)
    except IntegrityError:
        return JsonResponse({"errors": {"quantity": ["Not enough in stock."]}}, status=409)
    return JsonResponse({"order": order.id, "invoice_url": f"/invoices/{result.id}"}, status=201)


def get_invoice(request, result_id):
    try:
        result = write_invoice.get_result(result_id)
    except TaskResultDoesNotExist:
        return JsonResponse({"errors": {"id": ["No such invoice."]}}, status=404)
    invoice = result.return_value if result.status == "SUCCESSFUL" else None
    return JsonResponse({"status": result.status, "invoice": invoice})
