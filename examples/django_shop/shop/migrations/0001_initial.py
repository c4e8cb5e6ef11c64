from django.db import migrations, models


def add_product(apps, schema_editor):
    apps.get_model("shop", "Product").objects.create(name="teapot", price_cents=2450, stock=5)


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            "Product",
            [
                ("name", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("price_cents", models.PositiveIntegerField()),
                ("stock", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            "Order",
            [
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("product", models.ForeignKey("shop.Product", on_delete=models.PROTECT)),
                ("quantity", models.PositiveIntegerField()),
                ("invoice", models.TextField(blank=True)),
            ],
        ),
        migrations.RunPython(add_product, migrations.RunPython.noop),
    )
