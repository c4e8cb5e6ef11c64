from django.urls import path

from shop import views

urlpatterns = [path("orders", views.create_order), path("invoices/<result_id>", views.get_invoice)]
