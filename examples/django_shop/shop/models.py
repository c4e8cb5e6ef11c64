from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, primary_key=True)
    price_cents = models.PositiveIntegerField()
    stock = models.PositiveIntegerField()


class Order(models.Model):
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveIntegerField()
    invoice = models.TextField(blank=True)
