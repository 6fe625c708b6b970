"""The old address redirects to the new one (in process, no socket)."""

from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastapi.testclient import TestClient

app = FastAPI()


@app.get("/old")
def old():
    return RedirectResponse("/new")


response = TestClient(app).get("/old", allow_redirects=False)
assert response.status_code == 307, response.status_code
assert response.headers["location"] == "/new"
print("ok")
